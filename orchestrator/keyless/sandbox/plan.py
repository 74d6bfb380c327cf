"""Everything that is decided about a sandbox before it starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from keyless.settings import Configuration
from keyless_policies.model import Policy


@dataclass(frozen=True)
class Plan:
    policy: Policy
    configuration: Configuration
    audit: Path | None = None
    command: Sequence[str] = ()  # for the log's first record
    environ: Mapping[str, str] | None = None  # where secrets are read from, if not the process's own

    def privileges(self) -> list[dict[str, str]]:
        """What the sandbox gets beyond the default, and where each was asked for."""
        settings, origins = self.configuration.settings, self.configuration.origins
        granted = [{"grant": "root", "origin": origins["root"]}] if settings.root else []
        return granted + [{"grant": name, "origin": origins["cap"]} for name in settings.cap]
