"""Everything that is decided about a sandbox before it starts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keyless.spec.agent import Agent
from keyless.spec.recipe import Recipe
from keyless.spec.service import Main
from keyless.spec.settings import Configuration, Settings
from keyless_policies.model import Policy
from keyless_policies.options import WORKSPACE

ROOT_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "SETUID", "SETGID")


@dataclass(frozen=True)
class Volume:
    """A named sandbox's lasting /workspace. Its other volumes have names that start with this one's."""

    name: str  # for unsafe-local, a folder
    is_new: bool
    last_uid: int | None  # of the sandbox that last had it, and its image
    last_image: str


@dataclass(frozen=True)
class Plan:
    policy: Policy
    configuration: Configuration
    host_variables: Mapping[str, str] = field(repr=False)  # the caller's environment
    audit: Path | None = None
    command: Sequence[str] = ()  # for the log's first record
    agent: Agent | None = None
    notes: Sequence[str] = ()  # to tell at the start
    problem: str = ""  # why it cannot start
    given: Mapping[str, Any] = field(
        default_factory=dict
    )  # the caller's options, as a named sandbox remembers them
    lacking: Sequence[str] = ()  # the names of those that it once had, and could not remember
    recipe: Recipe | None = None  # in place of the one that the settings describe
    main: Main | None = None
    as_image: bool = False  # leave the image's folders, home and PATH as they are, and let sudo work
    workdir: str = WORKSPACE  # empty for the image's own
    name: str | None = None
    phase: str = "main"
    volume: Volume | None = None
    store: Path | None = None  # a folder of ours, for what its workspace needs
    placeholders: Mapping[str, str] = field(default_factory=dict)  # from the sandbox's last start
    on_ask: Any = field(default=None, repr=False)  # an OnAsk, which cannot cross to another process
    salt: str = field(default="", repr=False)  # for its masks
    environ: Mapping[str, str] | None = field(default=None, repr=False)  # for secrets, in place of that

    @property
    def settings(self) -> Settings:
        return self.configuration.settings

    @property
    def secret_variables(self) -> Mapping[str, str]:
        return self.host_variables if self.environ is None else self.environ

    def privileges(self) -> list[dict[str, str]]:
        """What the sandbox gets beyond the default, and where each was asked for."""
        settings, origins = self.settings, self.configuration.origins
        granted = [{"grant": "root", "origin": origins["root"]}] if settings.root else []
        return granted + [{"grant": name, "origin": origins["cap"]} for name in settings.cap]

    def announcements(self) -> Iterator[str]:
        if self.settings.backend == "unsafe-local":
            yield (
                f"WARNING: there is no sandbox (set by {self.configuration.origins['backend']}). "
                "Commands run on this machine "
                "as you, can read your files and real keys, and can ignore the proxy. "
                "No image or limit applies, and the log is partial"
            )
            return
        for port in self.settings.host_port:
            if not (origin := self.configuration.origins["host_port"]).endswith("="):
                yield f"localhost:{port} reaches that port on the host (set by {origin})"
        idle = "" if self.settings.root else "; only root can use it"
        for privilege in self.privileges():
            grant, origin = privilege["grant"], privilege["origin"]
            if origin.endswith("="):  # a program's own argument is no news to it
                continue
            if grant == "root":
                yield f"running as root, with {', '.join(ROOT_CAPABILITIES)} (set by {origin})"
            else:
                yield f"granting the capability {grant} (set by {origin}){idle}"
