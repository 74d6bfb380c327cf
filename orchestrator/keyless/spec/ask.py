"""A request that waits for an answer."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

# True is "allow" and False "deny". "always" and "never" answer its like too. None leaves it to `keyless answer`.
type Reply = bool | Literal["allow", "deny", "always", "never"] | None


@dataclass(frozen=True)
class Ask:
    """Its text is the sandbox's own choice."""

    id: str
    method: str  # empty for a connection that is not HTTP
    host: str
    port: int
    path: str
    secrets: Sequence[str]
    refs: Sequence[str]
    tool: str | None
    rule: str
    always: str  # what that answer would cover
    run: str = ""

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Self:
        return cls(**{each.name: data[each.name] for each in fields(cls) if each.name in data})

    def __str__(self) -> str:
        """One line that is safe to print, with the sandbox's own words last."""
        parts = [
            f"{self.method or 'a connection to'} {self.host}:{self.port}",
            *[f"with {', '.join(self.secrets)}"] * bool(self.secrets),
            *[f"tool {self.tool}"] * bool(self.tool),
            *[f"refs {' '.join(self.refs)}"] * bool(self.refs),
            *[f"path {self.path}"] * bool(self.path),
        ]
        return ascii(", ".join(parts))[1:-1]


type OnAsk = Callable[[Ask], Awaitable[Reply]]
