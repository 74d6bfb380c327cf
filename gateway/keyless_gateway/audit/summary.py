"""What a log comes to: for a run's last words, `log summary` and the page alike. Memory is bounded."""

import json
from collections import Counter, deque
from collections.abc import Collection, Iterable
from typing import Any

from keyless_gateway.audit.findings import Findings, request_of
from keyless_gateway.audit.records import Record, Row
from keyless_gateway.audit.totals import OTHERS, Table, count

_BYTES = "requests refused sent received"
_USAGE = "input_tokens output_tokens cost_usd unpriced"
_MOST_COMMANDS = 5000


class Summary:
    def __init__(self) -> None:
        self.tables = {
            "hosts": Table("host", _BYTES),
            "secrets": Table("secret host", _BYTES),
            "programs": Table("program", _BYTES),
            "models": Table("model", f"requests refused {_USAGE}"),
            "pushes": Table("repository ref", "requests refused"),
            "tools": Table("host tool", "requests refused"),
            "answers": Table("request answer by", "requests"),
        }
        self.reached = Counter[str]()
        self.published = Counter[str]()  # connections, by the sandbox's port
        self.refused = Counter[tuple[str, str]]()  # by host and reason
        self.failed = Counter[tuple[str, str]]()
        self.examples: dict[tuple[str, str], str] = {}  # what the first of each of those was told
        self.expected = Counter[str]()
        self.unswapped = Counter[tuple[str, str]]()  # by name and header
        self.scrubbed = 0
        self.lacks_allow_rules = False
        self._findings = Findings()
        self._commands = deque[dict[str, str]](maxlen=_MOST_COMMANDS)
        self._command_count = 0
        self._running: dict[str, dict[str, str]] = {}
        self._rules = deque[dict[str, str]](maxlen=_MOST_COMMANDS)

    def add_all(self, rows: Iterable[Row]) -> "Summary":
        for row in rows:
            self.add(row)
        return self

    def add(self, row: Row) -> None:
        host = row["host"][:300]
        self._findings.add(row)
        self._total(row, 1)
        self.scrubbed += row["scrubbed"] or 0
        for left in row.get("unswapped") or ():
            count(self.unswapped, (left["secret"], left["header"]), (left["secret"], OTHERS))
        if row["kind"] == "dns" and row["reason"] not in ("limit_reached", "dns_type"):
            return
        if row["kind"] == "published":
            count(self.published, str(row["port"]), OTHERS)
        elif row.get("quiet"):
            count(self.expected, host, OTHERS)
        elif row["verdict"] == "deny":
            self._problem(self.refused, row, host, row["reason"])
            self.lacks_allow_rules |= any(each["under"] == "allow" for each in row.get("advice") or ())
        elif row.get("failure"):
            self._problem(self.failed, row, host, row["failure"])
        else:
            count(self.reached, host, OTHERS)

    def add_event(self, event: Record) -> None:
        def texts(*names: str) -> dict[str, str]:
            return {name: str(event.get(name) or "")[:8003] for name in names}

        number = str(event.get("number"))
        match event:
            case {"event": "exec"}:
                self._command_count += 1
                self._commands.append(
                    command := {**texts("time", "user", "service"), "exit": "", **texts("command")}
                )
                self._running = {**dict(list(self._running.items())[-99:]), number: command}
            case {"event": "exit", "code": code, "outcome": outcome} if number in self._running:
                self._running.pop(number)["exit"] = str(code if outcome == "exited" else outcome)[:20]
            case {"event": "allow", "rules": rules}:
                self._rules.append({**texts("time", "by"), "added": json.dumps(rules)[:2000]})
            case {"event": "answer", "always": True}:
                self._rules.append(
                    {**texts("time", "by"), "added": f"{event.get('answer')} {event.get('covers')}"[:2000]}
                )

    def as_data(self, most: int | None = None, unfinished: Collection[Row] = ()) -> dict[str, Any]:
        """`unfinished` are rows that will be added when they end. `more` counts what each list leaves off."""
        for row in unfinished:
            self._total(row, 1)
        lists = {name: table.as_data(most) for name, table in self.tables.items()}
        sizes = {
            name: sum(bool(each.requests) for each in table.values()) for name, table in self.tables.items()
        }
        hosts = self.tables["hosts"]
        totals = {
            name: round(sum(getattr(each, name) for each in hosts.values()), 8)
            for name in f"{_BYTES} {_USAGE}".split()
        }
        for row in unfinished:
            self._total(row, -1)
        lists["commands"], sizes["commands"] = list(self._commands)[-(most or 0) :], self._command_count
        lists["rules"], sizes["rules"] = list(self._rules)[-(most or 0) :], len(self._rules)
        more = {name: size - len(lists[name]) for name, size in sizes.items()}
        return {"findings": list(self._findings.as_data(hosts)), "totals": totals, **lists, "more": more}

    def _total(self, row: Row, times: int) -> None:
        if row["kind"] == "dns":
            return
        host, tables = row["host"][:300], self.tables
        tables["hosts"].add((host,), row, times)
        for name in row["secrets"] or ():
            tables["secrets"].add((name, host), row, times)
        if program := row.get("program"):
            tables["programs"].add((program,), row, times)
        if row.get("model") or row.get("tokens"):
            tables["models"].add((row.get("model") or "(unknown)",), row, times)
        for ref in row.get("refs") or ():
            tables["pushes"].add(
                (host + (row["path"] or "")[:300].removesuffix("/git-receive-pack"), ref), row, times
            )
        if tools := row.get("tool"):
            for tool in tools.split():
                tables["tools"].add((host, tool), row, times)
        if (by := row.get("answered_by")) or row["reason"] == "unanswered":
            answer = "none" if not by else "deny" if row["reason"] == "declined" else "allow"
            tables["answers"].add(
                (request_of(row).replace(" ", f" {host}", 1) if row["path"] else host, answer, by or ""),
                row,
                times,
            )

    def _problem(self, counter: Counter[tuple[str, str]], row: Row, host: str, reason: str) -> None:
        count(counter, key := (host, reason), (OTHERS, reason))
        if key in counter and key not in self.examples:
            self.examples[key] = (row.get("detail") or row.get("message") or row.get("error") or "")[:2000]
