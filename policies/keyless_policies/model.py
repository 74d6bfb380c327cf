"""A loaded policy, as plain immutable values."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from keyless_policies.addresses import Address
from keyless_policies.hosts import HostPattern
from keyless_policies.paths import PathPattern

type Mode = Literal["allowlist", "public", "none"]
type Findings = tuple[tuple[str, frozenset[str]], ...]  # what inspectors find in a request, by a rule's key

AWS_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
CREDENTIAL_HEADERS = frozenset(
    {
        "authorization",
        "api-key",
        "apikey",
        "dd-api-key",
        "dd-application-key",
        "job-token",
        "ocp-apim-subscription-key",
        "private-token",
        "x-access-token",
        "x-api-key",
        "x-api-token",
        "x-auth-key",
        "x-auth-token",
        "x-goog-api-key",
        "x-subscription-token",
        "x-vault-token",
        "xi-api-key",
    }
)


@dataclass(frozen=True)
class Limit:
    per_minute: int | None = None
    total: int | None = None


@dataclass(frozen=True)
class Budget:
    usd: float | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class Rule:
    host: HostPattern
    origin: str = field(compare=False)  # "file:line", or the flag that made it
    methods: frozenset[str] | None = None
    paths: tuple[PathPattern, ...] | None = None
    private: bool = False
    follow: frozenset[str] = frozenset()  # "redirects", "links"
    protocol: str = "http"
    limit: Limit | None = None
    status: int | None = None
    quiet: bool = False
    conditions: Findings = ()
    withhold: frozenset[str] = frozenset()
    api: str | None = None  # the model API that it speaks, where the host's name does not say

    @property
    def opens_private(self) -> bool:
        return self.private or self.host.network is not None

    def describe(self) -> str:
        methods = ",".join(sorted(self.methods)) + " " if self.methods else ""
        methods = methods if self.protocol == "http" else f"{self.protocol} "
        conditions = (f"{key}={','.join(sorted(values))}" for key, values in self.conditions)
        words = [methods + self.host.text, *(path.text for path in self.paths or ()), *conditions]
        return " ".join([*words, *[f"api={self.api}"] * bool(self.api)])


@dataclass(frozen=True)
class Registry:
    """A rule for whichever registries a package client uses. Its paths start at each one's URL."""

    client: str
    origin: str = field(compare=False)
    methods: frozenset[str]
    paths: tuple[str, ...]
    follow: frozenset[str]


@dataclass(frozen=True)
class EnvSource:
    variable: str


@dataclass(frozen=True)
class FileSource:
    path: Path


@dataclass(frozen=True)
class DotenvSource:
    path: Path
    key: str


@dataclass(frozen=True)
class CommandSource:
    argv: tuple[str, ...]
    folder: Path
    ttl: float | None


@dataclass(frozen=True)
class IssuedSource:
    """Tokens found in these fields of the responses that another secret's hosts send."""

    parent: str
    fields: frozenset[str]
    only_headers_elsewhere: bool  # other places count only toward the hosts that issue the tokens
    issuers: tuple[Rule, ...] | None = None  # None: all of the parent's `to`


type Source = EnvSource | FileSource | DotenvSource | CommandSource | IssuedSource


@dataclass(frozen=True)
class Secret:
    """Where a secret comes from and where it may go. The value is never part of a policy."""

    name: str
    source: Source
    to: tuple[Rule, ...]
    origin: str = field(compare=False)
    headers: frozenset[str] = CREDENTIAL_HEADERS
    places: frozenset[str] = frozenset({"header"})
    signs: bool = False  # AWS credentials, which sign a request and are not swapped into it
    prefix: str | None = None
    exclusive: bool = True
    scrub: bool = True
    phases: frozenset[str] | None = None
    beside: frozenset[str] = frozenset()
    models: frozenset[str] | None = None
    budget: Budget | None = None
    to_key: str | None = field(default=None, compare=False)  # where the top file can bind it further
    as_written: Mapping[str, Any] = field(default_factory=dict, compare=False)  # all but `to`

    @property
    def variables(self) -> tuple[str, ...]:
        """Those that it may set in a sandbox."""
        return AWS_VARIABLES if self.signs else () if isinstance(self.source, IssuedSource) else (self.name,)

    def usable_in(self, phase: str | None) -> bool:
        return phase is None or self.phases is None or phase in self.phases


@dataclass(frozen=True)
class Route:
    host: HostPattern
    address: Address
    port: int | None


@dataclass(frozen=True)
class Upstream:
    routes: tuple[Route, ...] = ()  # the most specific first
    ca_pem: str | None = None
    proxy: str | None = field(
        default=None, repr=False
    )  # a URL, or "none". By default the host's variables say
    no_proxy: tuple[str, ...] | None = None
    as_written: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def route(self, host: str, port: int) -> tuple[Address, int] | None:
        routes = (route for route in self.routes if route.host.matches(host, port))
        return next(((route.address, route.port or port) for route in routes), None)


@dataclass(frozen=True)
class Fitting:
    """How an agent's login changes the preset of its API."""

    preset: str
    secret: str  # in place of the preset's own, or empty for none
    details: Mapping[str, Any]  # keys of the secret's section
    usual_url: str
    base_url: str


@dataclass(frozen=True)
class Flags:
    """The parts of a policy that the command line can give."""

    use: Sequence[str] = ()
    allow: Sequence[str] = ()
    secrets: Sequence[str] = ()
    mode: str | None = None
    fitting: Fitting | None = field(
        default=None, repr=False
    )  # stored trial results hold a digest of the repr


@dataclass(frozen=True)
class Expectation:
    """An entry under `tests`."""

    request: str
    verdict: str
    secrets: frozenset[str] | None
    phase: str | None
    origin: str
    action: Mapping[str, Any] = field(default_factory=dict)  # its `push`, `tool`, `model` and `fetch`


@dataclass(frozen=True)
class Input:
    """A file that a policy was read from, as it was then."""

    path: Path
    digest: str

    @classmethod
    def of(cls, path: Path, content: bytes) -> "Input":
        return cls(path.absolute(), hashlib.sha256(content).hexdigest())


@dataclass(frozen=True)
class Setting:
    value: object
    origin: str


@dataclass(frozen=True)
class TaskNetwork:
    """What someone else's task asks to reach. It opens no private address, and no secret goes there on its word."""

    hosts: tuple[Rule, ...] = ()
    public: str | None = None  # where it asked for every public host
    any_tcp: bool = False  # with that, ports other than the web's carry anything


@dataclass(frozen=True, eq=False)
class Policy:
    mode: Mode = "allowlist"
    mode_origin: str | None = None
    allow: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    ask: tuple[Rule, ...] = ()
    asks_the_rest: bool = False  # of what no rule allows or denies
    budget: Budget | None = None  # for all its model requests together
    secrets: Mapping[str, Secret] = field(default_factory=dict)
    upstream: Upstream = Upstream()
    task_network: TaskNetwork = TaskNetwork()
    fixed_by: str | None = None  # set where the user's allow rules have no say: what does
    registries: tuple[Registry, ...] = ()
    sandbox: Mapping[str, Setting] = field(default_factory=dict)
    path: Path | None = None
    inputs: tuple[Input, ...] = ()
    flags: Flags | None = None  # None unless it can be loaded again from `path` and these
    tests: tuple[Expectation, ...] = ()
