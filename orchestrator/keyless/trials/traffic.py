"""What a trial's audit logs say of it: what it cost, and whether it had a fair chance."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from keyless.trials.phases import AGENT, VERIFIER
from keyless_gateway import Row, Summary, read_rows

_NOT_THE_AGENTS_FAULT = (401, 402, 403, 408, 429)
_ABOUT_MONEY = re.compile(rb"credit balance|billing|quota|usage limit", re.IGNORECASE)


@dataclass
class Traffic:
    everything: Summary = field(default_factory=Summary)
    agents: Summary = field(default_factory=Summary)
    verifiers: Summary = field(default_factory=Summary)
    _last_call: Row | None = None
    _was_answered: bool = False

    @classmethod
    def of(cls, folder: Path) -> "Traffic":
        traffic = cls()
        for log in (*folder.glob("*audit.jsonl"), *folder.glob("steps/*/*audit.jsonl")):
            for row in read_rows(log):
                traffic._add(row)
        return traffic

    def why_the_model_failed(self, output: bytes) -> str | None:
        """`output` is the end of the agent's. A 400 is its own fault if its prompt grew too long."""
        if not (row := self._last_call) or not ((status := row["status"] or 0) >= 400 or row.get("failure")):
            return None
        is_theirs = (
            row.get("failure") or status >= 500 or (status in _NOT_THE_AGENTS_FAULT and row["secrets"])
        )
        if is_theirs or not self._was_answered or (status == 400 and _ABOUT_MONEY.search(output)):
            return f"the agent's last request to {row['host']} failed ({row.get('error') or status}): see agent.log"
        return None

    def why_the_verifier_failed(self) -> str | None:
        refused = [host for host, reason in self.verifiers.refused if reason == "not_allowed"]
        for host in refused:
            return (
                f"the verifier was refused {host}: allow that in the task, or pass --default-network public"
            )
        return next((f"the verifier could not reach {host}" for host, _ in self.verifiers.failed), None)

    def _add(self, row: Row) -> None:
        self.everything.add(row)
        if row["phase"] == VERIFIER:
            self.verifiers.add(row)
        elif row["phase"] == AGENT:
            self.agents.add(row)
            if (
                row.get("model")
                and row["verdict"] == "allow"
                and not (row["path"] or "").count("count_tokens")
            ):
                self._last_call = row
                self._was_answered |= (row["status"] or 400) < 400
