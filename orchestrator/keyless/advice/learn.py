"""Writes the narrowest readable policy that allows a recorded run."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from ipaddress import ip_address

from pydantic import TypeAdapter

from keyless.advice.replay import is_policys, refs_of, request_of
from keyless.host.text import printable
from keyless.spec.errors import UsageError
from keyless_gateway import Reader, Row
from keyless_policies.addresses import Scope, scope_of
from keyless_policies.apis import known_api
from keyless_policies.conditions import DELETED, LIMITS, PUSH, TOOLS
from keyless_policies.decide import Judge
from keyless_policies.editing import RuleData, data_of, inline, rule_data
from keyless_policies.errors import PolicyError
from keyless_policies.hosts import HostPattern, canonical_host
from keyless_policies.load import load_policy
from keyless_policies.model import Flags, Policy, Rule
from keyless_policies.paths import PathPattern
from keyless_policies.readings import as_sent

_MOST_HOSTS = 5000
_MOST_PATHS = 20
_MOST_COMMENTS = 100
_IDENTIFIER = re.compile(r"\d+|[0-9a-f-]{16,}|.{81,}|.*[^\w.~@:+,=-].*", re.IGNORECASE | re.ASCII)


class _Paths:
    """Patterns that cover every path added. When there are too many, they become shorter and wider."""

    def __init__(self) -> None:
        self.patterns: set[str] = set()
        self._depth = 4 * _MOST_PATHS

    def add(self, path: str) -> None:
        segments = as_sent(path).split("/")[1:]
        if {".", ".."} & {*segments} or "" in segments[:-1] or not path.startswith("/"):
            self._depth = 0  # servers read it in different ways
        if odd := [at for at, segment in enumerate(segments) if "%" in segment or ";" in segment]:
            segments[odd[0] :] = ["**"]
        pattern = self._cut(
            "".join("/*" if part != "**" and _IDENTIFIER.fullmatch(part) else f"/{part}" for part in segments)
        )
        self.patterns.add(pattern)
        while len(self.patterns) > _MOST_PATHS or len(pattern) > 400:
            self._depth = min(self._depth, max(each.count("/") for each in self.patterns)) - 1
            self.patterns, pattern = set(map(self._cut, self.patterns)), self._cut(pattern)

    def _cut(self, pattern: str) -> str:
        parts = pattern.split("/")[1:]
        return "/" + "/".join(
            [*parts[: self._depth], "**"] if len(parts) > self._depth or not parts else parts
        )


@dataclass
class _Use:
    paths: dict[str, _Paths] = field(default_factory=lambda: defaultdict(_Paths))  # by method
    bindings: dict[Rule, set[str]] = field(
        default_factory=lambda: defaultdict(set)
    )  # the methods that used each
    protocol: str | None = None
    private: bool = False
    limits: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # its `push` and `tools`
    tool_paths: _Paths = field(default_factory=_Paths)
    limited_before: dict[str, dict[Rule, None]] = field(default_factory=lambda: defaultdict(dict))
    deleted: bool = False
    api: str | None = None

    def rules(self, host: str, with_paths: bool) -> Iterator[RuleData]:
        if self.protocol:
            yield rule_data(host, protocol=self.protocol, private=self.private)
        for rule, methods in self.bindings.items():
            used = replace(rule, host=HostPattern.parse(host), methods=frozenset(methods), follow=frozenset())
            others = tuple(
                each for each in rule.conditions if each[0] not in LIMITS
            )  # the allow rules have those
            yield data_of(replace(used, private=self.private, conditions=others))
        groups = defaultdict(list)
        for method, paths in sorted(self.paths.items()):
            groups[tuple(sorted(paths.patterns)) if with_paths else ()].append(method)
        for patterns, group in groups.items():
            named = group if all(re.fullmatch(r"[A-Z][A-Z_-]*", method) for method in group) else []
            push = (
                []
                if self.deleted or "POST" not in group
                else sorted(each.removeprefix("refs/heads/") for each in self.limits[PUSH])
            )
            yield rule_data(
                host, methods=named, paths=patterns, push=push, private=self.private, api=self.api
            )
        if tools := sorted(self.limits[TOOLS]):
            wider = [] if with_paths else [_paths_of(rule) for rule in self.limited_before[TOOLS]]
            routes = sorted(self.tool_paths.patterns.union(*wider)) if all(wider) else []
            yield rule_data(host, methods=["POST"], paths=routes, tools=tools, private=self.private)

    def denials(self, host: str) -> Iterator[RuleData]:
        """What was limited, and not used at all, must not become free."""
        if self.limited_before[PUSH] and not self.limits[PUSH]:
            yield rule_data(host, push=["refs/**"])
        for rule in () if self.limits[TOOLS] else self.limited_before[TOOLS]:
            yield rule_data(host, methods=sorted(rule.methods or ()), paths=_paths_of(rule), tools=["*"])


def _paths_of(rule: Rule) -> list[str]:
    return [path.text for path in rule.paths or ()]


class Learner:
    def __init__(self, log: Reader, with_paths: bool) -> None:
        self._log = log
        self._with_paths = with_paths
        self._header = log.header
        self._judge: Judge | None = None
        self._allowed: dict[str, _Use] = defaultdict(_Use)
        self._secrets: dict[str, dict[str, _Use]] = defaultdict(lambda: defaultdict(_Use))
        self._models: dict[str, set[str]] = defaultdict(set)
        self._refused: Counter[str] = Counter()

    def policy(self) -> str:
        # The run's own policy, if it is still there, knows where secrets come from and how they are bound.
        with suppress(PolicyError, TypeError, ValueError):
            flags = TypeAdapter(Flags).validate_python(self._header.get("flags") or {})
            self._judge = Judge(load_policy(self._header.get("policy"), flags))
        for row in self._log.whole_rows():
            if is_policys(row):
                self._add(row) if row["verdict"] == "allow" else self._add_refusal(row)
        return "".join(f"{line}\n" for line in self._lines())

    def _add(self, row: Row) -> None:
        request = request_of(row)
        try:
            host = canonical_host(request.host)
        except ValueError:
            return self._add_refusal(row)
        place = f"[{host}]:{request.port}" if ":" in host else f"{host}:{request.port}"
        use = self._allowed[place]
        if len(self._allowed) > _MOST_HOSTS:
            raise UsageError(
                f"that run reached over {_MOST_HOSTS} hosts, which is too many to list: use `mode: public`"
            )
        if not (self._judge and self._judge.policy.upstream.route(host, request.port)):
            with suppress(ValueError):
                use.private |= scope_of(ip_address(row.get("address") or "")) is Scope.PRIVATE
        if not request.method:
            use.protocol = row["kind"]
            return None
        method = request.method.upper()
        use.paths[method].add(request.path)
        for old in self._judge.rules_for(host, request.port).conditional if self._judge else ():
            for key in dict(old.conditions).keys() & {*LIMITS}:
                if self._judge and old not in (*self._judge.policy.deny, *self._judge.policy.ask):
                    use.limited_before[key][old] = None
        if refs := refs_of(row):
            use.limits[PUSH].update(refs)
            use.deleted |= refs != row["refs"] or any(
                each.startswith(DELETED) for each in refs
            )  # no `push` allows that
        if row.get("tool"):
            use.limits[TOOLS].update(re.sub(r"[*,]", "_", row["tool"]).split())
            use.tool_paths.add(request.path)
        if self._judge and not known_api(host):
            use.api = use.api or self._judge.api_of(request)
        for name in row["secrets"] if row.get("model") else ():
            self._models[name].add(row["model"])
        for name in filter(str.isidentifier, row["secrets"] or ()):  # captured tokens come with their secret
            bound = self._secrets[name][place]
            known = self._judge.rules_for(host, request.port).bindings if self._judge else ()
            matching = (
                rule for secret, rule in known if secret.name == name and _matches(rule, method, request.path)
            )
            if (rule := next(matching, None)) and (rule.paths or not self._with_paths):
                bound.bindings[rule].add(method)
            else:
                bound.paths[method].add(request.path)

    def _add_refusal(self, row: Row) -> None:
        path = (row["path"] or "").partition("?")[0][:200] if self._with_paths else ""
        text = f"{row['method'] or row['kind']} {row['host']}:{row['port']}{path} ({row['reason']})"
        self._refused[text if text in self._refused or len(self._refused) < _MOST_COMMENTS else "others"] += 1

    def _lines(self) -> Iterator[str]:
        before = self._judge.policy if self._judge else Policy()
        yield _comment(f"Learned from the run {self._header.get('run')}. Read it before you use it.")
        yield from _listed(
            "allow",
            (
                rule
                for host, use in sorted(self._allowed.items())
                for rule in use.rules(host, self._with_paths)
            ),
        )
        kept = [data_of(rule) for rule in before.deny if rule.paths or rule.methods or rule.conditions]
        yield from _listed(
            "deny",
            [*kept, *(rule for host, use in sorted(self._allowed.items()) for rule in use.denials(host))],
        )
        yield from _listed("ask", map(data_of, before.ask))
        if self._secrets:
            yield "secrets:"
        for name, uses in sorted(self._secrets.items()):
            yield f"  {inline(name)}:"
            written = before.secrets[name].as_written if name in before.secrets else {}
            if self._models[name] and "models" not in written:
                written = {**written, "models": sorted(self._models[name])}
            yield from (f"    {key}: {inline(value)}" for key, value in written.items())
            yield from _listed(
                "to", (rule for host, use in sorted(uses.items()) for rule in use.rules(host, True)), "    "
            )
        for name in self._header.get("secrets") or ():
            if name not in self._secrets and str(name).isidentifier():
                yield _comment(f"The secret {name} was not used.")
        if before.upstream.as_written:
            yield re.sub(r"//[^/ ]*@", "//", f"upstream: {inline(before.upstream.as_written)}")
        if self._refused:
            yield "# These were refused, and still are unless a rule above covers them:"
        yield from (_comment(f"  {text}: {count}") for text, count in self._refused.most_common())


def _matches(rule: Rule, method: str, path: str) -> bool:
    return method in (rule.methods or {method}) and any(
        each.matches(as_sent(path)) for each in rule.paths or [PathPattern("/**")]
    )


def _listed(key: str, rules: Iterable[RuleData], indent: str = "") -> list[str]:
    lines = [f"{indent}  - {inline(rule)}" for rule in rules]
    return [f"{indent}{key}:", *lines] if lines else []


def _comment(text: str) -> str:
    return f"# {printable(text)}"
