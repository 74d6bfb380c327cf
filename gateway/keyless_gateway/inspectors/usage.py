"""Gathers what a provider says that one answer has used, from a whole response or from its events."""

import re
from dataclasses import dataclass, field
from typing import Any

HINT = re.compile(rb'"usage|\[DONE\]')

_LAST_EVENTS = {
    *("message_delta", "response.completed", "response.incomplete", "response.failed", "response.done"),
    *("interaction.complete", "interaction.completed"),
}


@dataclass
class Reported:
    model: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    is_final: bool = False
    _only_began: bool = False

    def see(self, event: Any) -> None:
        if isinstance(event, list):
            for each in event:
                self.see(each if isinstance(each, dict) else None)
        elif event == "[DONE]":
            self.end()
        elif isinstance(event, dict):
            kind = str(event.get("type") or event.get("event_type"))
            for holder in (event, *map(event.get, ("message", "response", "interaction"))):
                if isinstance(holder, dict) and self._take(holder):
                    self._only_began = kind == "message_start"
                    self.is_final |= kind in _LAST_EVENTS

    def end(self) -> None:
        """The response has come to its proper end."""
        self.is_final |= bool(self.usage) and not self._only_began

    def _take(self, holder: dict[str, Any]) -> bool:
        usage, model = (
            holder.get("usage") or holder.get("usageMetadata"),
            holder.get("model") or holder.get("modelVersion"),
        )
        self.model = model[:300] if isinstance(model, str) else self.model
        if not isinstance(usage, dict) or holder.get("status") in ("queued", "in_progress"):
            return False
        self.usage |= {key: value for key, value in usage.items() if value is not None}
        if isinstance(tier := holder.get("service_tier"), str):
            self.usage["service_tier"] = tier
        return True


def is_only_usage(event: Any) -> bool:
    """The chunk of a stream of chat that comes only if it is asked for."""
    return isinstance(event, dict) and event.get("choices") == [] and bool(event.get("usage"))
