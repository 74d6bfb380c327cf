"""The shape of a policy file."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StringConstraints,
    model_validator,
)

from keyless_policies.conditions import LIMITS
from keyless_policies.decide import Request
from keyless_policies.errors import PolicyError
from keyless_policies.hosts import HostPattern
from keyless_policies.options import SandboxOptions
from keyless_policies.paths import PathPattern
from keyless_policies.proxies import Proxy
from keyless_policies.values import Dollars, Folded, OneOrMany, Section, Trimmed, VariableName

# Swapping a key into one of these would send it to another host, or break the request's framing.
_ROUTING_HEADERS = {"host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "expect"}


def _host(text: str) -> str:
    HostPattern.parse(text)
    return text


def _allowed_host(text: str) -> str:
    pattern = HostPattern.parse(text)
    if pattern.spans_public_suffix():
        raise ValueError(
            f"{text!r} covers domains that anyone can register: name one, as in '*.example.{pattern.name}'"
        )
    return text


def _path(text: str) -> str:
    PathPattern.parse(text)
    return text


def _method(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z_-]*", text):
        raise ValueError(f"{text!r} is not one HTTP method: write a list, as in [GET, POST]")
    return text.upper()


def _header(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", text):
        raise ValueError(f"{text!r} is not a header name: write the name alone, as in x-team-key")
    if text.lower() in _ROUTING_HEADERS:
        raise ValueError(f"the {text} header routes or frames a request, so it cannot carry a secret")
    return text.lower()


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", text):
        raise ValueError(f"{text!r} is not one name: write a list, as in [one, other]")
    return text


def _branches(text: str) -> str:
    if not re.fullmatch(r"[^\s:?\[\\~^,]+", text) or "" in text.split("/"):
        raise ValueError(
            f"{text!r} is not one pattern of branches: write a list, as in [agent/**, refs/tags/v*]"
        )
    if any("**" in part and part != "**" for part in text.split("/")):
        raise ValueError(f"{text!r}: `**` must stand between slashes, as in agent/**")
    return text


def _pattern(text: str) -> str:
    if not re.fullmatch(r"[^\s,]+", text):
        raise ValueError(f"{text!r} is not one name or pattern: write a list, as in [list_*, get_issue]")
    return text


def _use(value: object) -> object:
    if not isinstance(value, dict):
        return value
    if value.keys() != {"preset", "push"}:
        raise ValueError("write a preset's name, a path, or {preset: github:OWNER/REPO, push: [BRANCHES]}")
    branches = value["push"] if isinstance(value["push"], list) else [value["push"]]
    return f"{value['preset']}:{','.join(map(str, branches))}"


def _proxy(text: str) -> str:
    if text.lower() == "none":
        return "none"
    Proxy.parse(text)
    return text


def _host_alone(value: object) -> object:
    return {"host": value} if isinstance(value, str) else value


type Methods = Annotated[OneOrMany[Annotated[Trimmed, AfterValidator(_method)]], Field(min_length=1)]
type Paths = Annotated[OneOrMany[Annotated[Trimmed, AfterValidator(_path)]], Field(min_length=1)]
type Names = Annotated[OneOrMany[Annotated[Trimmed, AfterValidator(_name)]], Field(min_length=1)]
type Branches = OneOrMany[Annotated[Trimmed, AfterValidator(_branches)]]
type Patterns = OneOrMany[Annotated[Trimmed, AfterValidator(_pattern)]]
type Followed = OneOrMany[Annotated[Literal["redirects", "links"], Folded]]


class RuleSection(Section):
    host: Annotated[Trimmed, AfterValidator(_host)]
    """A name, `*.name`, address or range, with an optional `:port` or `:*`."""
    methods: Methods = []
    """The HTTP methods that the rule matches. Left out, it matches all."""
    paths: Paths = []
    """The paths that the rule matches: `*` is one segment, `**` any number. Left out, it matches all."""
    push: Branches = []
    """The branches that a git push may create or move. Under deny and ask: pushes that touch one of them."""
    tools: Patterns = []
    """The MCP tools that may be called. Under deny and ask: calls of them."""
    mutations: OneOrMany[Annotated[Trimmed, AfterValidator(_name)]] = []
    """Match only GraphQL requests with no other mutations. Under deny and ask: those with one of them."""


class LimitSection(Section):
    per_minute: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """The most in any 60 seconds."""
    total: Annotated[int, Field(ge=1)] | None = None
    """The most in the sandbox's life."""

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not (self.per_minute or self.total):
            raise ValueError("give `per_minute`, `total` or both")
        return self


class AllowSection(RuleSection):
    host: Annotated[Trimmed, AfterValidator(_allowed_host)]
    """A name, `*.name`, address or range. Ports 80 and 443, unless `:port` or `:*` follows."""
    private: bool = False
    """Let the host resolve to a private or loopback address."""
    follow: Followed = []
    """Also allow downloads from where its responses redirect, or link to Python packages."""
    protocol: Annotated[Literal["http", "tcp", "tls"], Folded] = "http"
    """tcp carries anything. tls carries TLS for this name, without decrypting it."""
    limit: LimitSection | None = None
    """How many requests or connections each sandbox may make."""
    lfs: Annotated[OneOrMany[Annotated[Literal["download", "upload"], Folded]], Field(min_length=1)] = []
    """Match only Git LFS batch requests for these operations."""
    withhold: Names = []
    """JSON fields whose text is taken out of its responses."""
    api: (
        Annotated[Literal["anthropic", "openai", "gemini", "openrouter", "bedrock", "none"], Folded] | None
    ) = None
    """The model API that it speaks. The providers' own hosts are known, and `none` leaves them unread."""

    @model_validator(mode="after")
    def _opaque_is_whole(self) -> Self:
        of_http = sorted(self.model_fields_set - {"host", "protocol", "private", "limit"})
        if self.protocol != "http" and any(getattr(self, key) or key in LIMITS for key in of_http):
            raise ValueError(
                f"`protocol: {self.protocol}` is not read, so it cannot have {', '.join(of_http)}"
            )
        if self.protocol == "tcp" and HostPattern.parse(self.host, frozenset()).ports == frozenset():
            raise ValueError(f"`protocol: tcp` needs a port, as in {self.host}:22")
        return self


class RegistrySection(Section):
    client: Annotated[Literal["pip", "npm", "apt"], Folded]
    """The client whose configuration names the registries."""
    methods: Methods = ["GET", "HEAD"]
    """The HTTP methods to allow."""
    paths: Paths = ["/**"]
    """The paths to allow, below each registry's URL."""
    follow: Followed = []
    """As in an allow rule."""


class DenySection(RuleSection):
    status: Annotated[int, Field(ge=400, le=599)] | None = None
    """The status of the refusal, in place of 403."""
    quiet: bool = False
    """The refusal is expected: record it, but keep it apart in summaries."""
    graphql: Names = []
    """Match only GraphQL requests that use one of these fields or mutations."""


type AllowRules = OneOrMany[Annotated[AllowSection, BeforeValidator(_host_alone, str | AllowSection)]]
type DenyRules = OneOrMany[Annotated[DenySection, BeforeValidator(_host_alone, str | DenySection)]]


def _no_switch(value: object) -> object:
    if isinstance(value, str | bool) and str(value).lower() in ("true", "false", "yes", "no", "on", "off"):
        raise ValueError(
            "this takes rules. To ask about whatever no rule matches, write `sandbox: {ask: true}`"
        )
    return value


class SourceSection(Section):
    env: VariableName | None = None
    """A variable of the process that runs keyless."""
    file: Trimmed | None = None
    """A file that holds only the value."""
    dotenv: Trimmed | None = None
    """A file of KEY=value lines."""
    key: Trimmed | None = None
    """The key in the dotenv file. Defaults to the secret's name."""
    command: Annotated[list[str], Field(min_length=1)] | None = None
    """A program and its arguments. It runs on the host and prints the value."""
    ttl: Annotated[float, Field(gt=0)] | None = None
    """Seconds after which the command runs again."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.env, self.file, self.dotenv, self.command))) != 1:
            raise ValueError("give exactly one of env, file, dotenv and command")
        if self.key and not self.dotenv:
            raise ValueError("`key` goes only with `dotenv`")
        if self.ttl and not self.command:
            raise ValueError("`ttl` goes only with `command`")
        return self


type Places = Annotated[
    OneOrMany[Annotated[Literal["header", "query", "path", "body", "websocket"], Folded]], Field(min_length=1)
]


class CaptureSection(Section):
    fields: Annotated[OneOrMany[Annotated[str, Folded]], Field(min_length=1)]
    """The JSON or form fields that hold tokens."""
    to: Annotated[AllowRules, Field(min_length=1)]
    """The requests that may carry those tokens."""
    issuers: Annotated[AllowRules, Field(min_length=1)] = Field([], alias="from")
    """The requests whose responses issue them. Default: all of the secret's `to`."""
    places: Places = Field(["header"], alias="in")
    """Where they are swapped. Default: headers, and the secret's own places toward its own hosts."""


class BudgetSection(Section):
    usd: Dollars | None = None
    """The most that its model requests may cost, in US dollars."""
    tokens: Annotated[int, Field(ge=0)] | None = None
    """The most tokens, in and out, that they may use."""

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.usd is None and self.tokens is None:
            raise ValueError("give `usd`, `tokens` or both")
        return self


class SecretSection(Section):
    type: Annotated[Literal["value", "aws-sigv4"], Folded] = "value"
    """aws-sigv4: AWS credentials, with which the gateway signs requests again."""
    capture: CaptureSection | None = None
    """Give placeholders to the tokens that its hosts issue."""
    source: SourceSection | None = Field(None, alias="from")
    """Where the value comes from. Defaults to the variable of the same name."""
    to: AllowRules = []
    """The requests that may carry the value."""
    also_to: AllowRules = []
    """For a secret that a preset or a used file defines: further requests that may carry it."""
    headers: OneOrMany[Annotated[Trimmed, AfterValidator(_header)]] = []
    """Headers to swap in, beside the usual credential headers."""
    places: Places = Field(["header"], alias="in")
    """The parts of a request in which the placeholder is swapped."""
    prefix: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9._/:-]{0,64}$")] | None = None
    """The public start of the value, which the placeholder keeps."""
    phases: Annotated[OneOrMany[Annotated[str, Folded]], Field(min_length=1)] = []
    """The phases in which it may be used. Left out: all, and in a trial the agent's."""
    exclusive: bool = True
    """The secret's hosts refuse credentials that are not placeholders."""
    beside: OneOrMany[Trimmed] = []
    """Ids that may stand beside the placeholder in a credential header, though they look like keys."""
    models: Annotated[Patterns, Field(min_length=1)] = []
    """The models that it may be used for."""
    budget: BudgetSection | None = None
    """What each sandbox may spend with it."""
    scrub: bool = True
    """Take the value out of responses. A value under 12 bytes needs false."""

    @model_validator(mode="after")
    def _signing_swaps_nothing(self) -> Self:
        if self.type == "aws-sigv4":
            if self.model_fields_set & {"places", "headers", "prefix", "capture"}:
                raise ValueError(
                    "an aws-sigv4 secret only signs, so it takes no `in`, `headers`, `prefix` or `capture`"
                )
            if self.source and (self.source.env or self.source.key):
                raise ValueError("an aws-sigv4 secret has the usual AWS_ names: leave `env` and `key` out")
        return self


class UpstreamSection(Section):
    connect_to: dict[Annotated[Trimmed, AfterValidator(_host)], Trimmed] = {}
    """For a host or host:port, the address to dial in place of a lookup."""
    ca: Trimmed | None = None
    """A PEM file of authorities to trust beside the machine's."""
    proxy: Annotated[Trimmed, AfterValidator(_proxy)] | None = None
    """A proxy for all traffic, or `none`. Defaults to the host's own proxy variables."""
    no_proxy: OneOrMany[Trimmed] | None = None
    """Hosts, domains and ranges to reach directly. With the host's own proxy, defaults to its NO_PROXY."""


def _request(text: str) -> str:
    method, *url = text.split()
    if len(url) != 1:
        raise ValueError("write a method and a URL, as in `GET https://example.com/`")
    try:
        Request.from_url(_method(method), url[0])
    except PolicyError as error:
        raise ValueError(str(error)) from None
    return f"{method.upper()} {url[0]}"


class TestSection(Section):
    request: Annotated[Trimmed, Field(min_length=1), AfterValidator(_request)]
    """A method and a URL."""
    expect: Annotated[Literal["allow", "deny", "ask"], Folded]
    """The verdict that it must get."""
    secrets: OneOrMany[VariableName] | None = None
    """Exactly the secrets that it may carry."""
    phase: Annotated[str, Folded] | None = None
    """The phase to judge it in."""
    push: OneOrMany[Trimmed] = []
    """The branches that it pushes. One that it deletes is written :NAME."""
    tool: Trimmed | None = None
    """The MCP tool that it calls."""
    model: Trimmed | None = None
    """The model that it asks for, with each secret that it may carry."""
    fetch: OneOrMany[Trimmed] = []
    """The URLs that it has a model's provider fetch."""


class PolicyDocument(Section):
    """A keyless policy."""

    mode: Annotated[Literal["allowlist", "public", "none"], Folded] = "allowlist"
    """allowlist: only what rules allow. public: HTTP(S) to any public host. none: nothing."""
    use: OneOrMany[Annotated[Trimmed, BeforeValidator(_use, str | dict[str, str | list[str]])]] = []
    """Presets and other policy files to add."""
    allow: AllowRules = []
    """Requests to let through."""
    registries: OneOrMany[RegistrySection] = []
    """Package registries to let through, found when the sandbox starts."""
    deny: DenyRules = []
    """Requests to refuse, whatever else allows them."""
    ask: Annotated[AllowRules, BeforeValidator(_no_switch)] = []
    """Requests to hold until someone answers, even if a rule allows them."""
    secrets: Annotated[
        dict[VariableName, SecretSection],
        BeforeValidator(lambda v: {} if v is None else v, dict[str, SecretSection] | None),
    ] = {}
    """The sandbox's variables that hold placeholders."""
    upstream: UpstreamSection = UpstreamSection()
    """How the gateway reaches allowed hosts."""
    tests: OneOrMany[TestSection] = []
    """Checked by `keyless policy test`."""
    sandbox: SandboxOptions = SandboxOptions()
    """Options of `keyless run`, by the same names."""
