"""What a policy's rules say of a request. The gateway's `admit` makes a verdict of that."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple, Self
from urllib.parse import urlsplit

from keyless_policies.addresses import Address, Scope, destinations, scope_of
from keyless_policies.apis import known_api
from keyless_policies.conditions import LIMITS, touches
from keyless_policies.errors import PolicyError
from keyless_policies.hosts import WEB_PORTS, as_address, format_authority, format_host, parse_authority
from keyless_policies.model import Findings, Policy, Rule, Secret
from keyless_policies.readings import AS_SENT, Reading, as_sent, readings_of
from keyless_policies.reasons import Reason


@dataclass(frozen=True)
class Request:
    host: str  # canonical
    port: int
    method: str
    path: str
    tls: bool = True
    facts: Findings = ()  # a condition whose key is missing here is taken to be harmless

    @classmethod
    def from_url(cls, method: str, url: str) -> Self:
        try:
            parts = urlsplit(url.strip() if "://" in url else f"https://{url.strip()}")
            if parts.scheme not in ("http", "https", "ws", "wss"):
                raise ValueError("it must start with https:// or http://")
            host, port = parse_authority(parts.netloc.rpartition("@")[2])
        except ValueError as error:
            raise PolicyError(f"that is not a URL keyless can judge: {error}") from None
        tls = parts.scheme in ("https", "wss")
        return cls(host, port or (443 if tls else 80), method.strip().upper(), parts.path or "/", tls)

    @property
    def authority(self) -> str:
        return format_authority(self.host, self.port)

    @property
    def url(self) -> str:
        port = "" if self.port == (443 if self.tls else 80) else f":{self.port}"
        return f"{'https' if self.tls else 'http'}://{format_host(self.host)}{port}{self.path}"

    def __str__(self) -> str:
        return f"{self.method or 'A connection to'} {self.authority}{as_sent(self.path)[:200]}"


@dataclass(frozen=True)
class Decision:
    verdict: Literal["allow", "deny", "ask"]  # the last only as told to a user
    reason: Reason
    rule: str | None = None
    message: str = ""
    secrets: frozenset[str] = frozenset()  # those that this request may carry
    unsure_secrets: frozenset[str] = frozenset()  # those bound under only some readings of the path
    private: bool = False
    follow: frozenset[str] = frozenset()
    protocol: str = "http"
    limited: frozenset[tuple[Rule, str | None]] = frozenset()  # with the secret, if only its use counts
    withheld: frozenset[str] = frozenset()  # fields of the response
    unread: frozenset[str] = frozenset()  # the keys of conditions that the request has no facts for
    advice: tuple[
        tuple[str, str], ...
    ] = ()  # rules that would allow it, each after the key that it goes under
    lasts: bool = False  # though its reason is one that usually passes
    retry_after: int | None = None
    status: int | None = None
    quiet: bool = False

    @property
    def allowed(self) -> bool:
        return self.verdict == "allow"

    @property
    def may_pass(self) -> bool:
        """Whether trying again can help, with nothing changed."""
        passing = (Reason.UPSTREAM_FAILED, Reason.SECRET_UNAVAILABLE, Reason.AUDIT_FAILED)
        return not self.lasts and ((self.status or self.reason.status) == 429 or self.reason in passing)


def deny(reason: Reason, message: str, rule: str | None = None, status: int | None = None) -> Decision:
    return Decision("deny", reason, rule, message, status=status)


class HostRules(NamedTuple):
    """The part of a policy that concerns one host and port."""

    deny: tuple[Rule, ...]
    allow: tuple[Rule, ...]
    bindings: tuple[tuple[Secret, Rule], ...]
    bindings_allow: bool  # no allow rule names the host, so its secrets' rules stand in
    patterns: tuple[str, ...]
    tunnels: tuple[Rule, ...]
    conditional: tuple[Rule, ...]
    ask: tuple[Rule, ...]
    apis: tuple[Rule, ...]
    api: str | None  # where none of those matches


class Judge:
    def __init__(self, policy: Policy, phase: str | None = None) -> None:
        """With no phase, every secret counts."""
        self.policy = policy
        self.phase = phase
        self._bindings = [(s, rule) for s in policy.secrets.values() if s.usable_in(phase) for rule in s.to]
        self.rules_for = lru_cache(maxsize=256)(self._rules_for)
        self.decide = lru_cache(maxsize=64)(self._decide)

    def _decide(self, request: Request) -> Decision:
        if self.policy.mode == "none":
            return deny(
                Reason.NOT_ALLOWED, f"{request}: this sandbox has no network.", self.policy.mode_origin
            )
        rules = self.rules_for(request.host, request.port)
        if rules.tunnels and (tunnel := self.decide_tunnel(request.host, request.port)):
            return tunnel
        readings = _readings(request, rules.patterns)
        first, *others = (self._decide_as_read(request, rules, *reading) for reading in readings.items())
        if dissent := next((other for other in others if other.allowed != first.allowed), None):
            return ambiguous(request, first.rule or dissent.rule)
        if not first.allowed:
            return first
        if others:
            sure = first.secrets.intersection(*(other.secrets for other in others))
            unsure = first.secrets.union(*(other.secrets for other in others)) - sure
            private = first.private and all(other.private for other in others)
            first = replace(
                first,
                secrets=sure,
                unsure_secrets=unsure,
                private=private,
                follow=first.follow.intersection(*(o.follow for o in others)),
                limited=first.limited.union(*(other.limited for other in others)),
                withheld=first.withheld.union(*(other.withheld for other in others)),
            )
        if rules.conditional:
            keys = {
                key for rule in rules.conditional if may_match(rule, request) for key, _ in rule.conditions
            }
            first = replace(first, unread=frozenset(keys - dict(request.facts).keys()))
        return self._vet_literal(request, first)

    @cached_property
    def if_answered(self) -> "Judge":
        """Says what a request may carry and reach, once someone has allowed what no rule does."""
        return Judge(
            replace(self.policy, mode="public", allow=(*self.policy.allow, *self.policy.ask)), self.phase
        )

    def asked_by(self, request: Request) -> Rule | None:
        """A condition that there is no fact for yet is taken to hold."""
        facts = dict(request.facts)
        for rule in self.rules_for(request.host, request.port).ask:
            if not request.method or (
                may_match(rule, request)
                and all(
                    key not in facts or touches(key, values, facts[key]) for key, values in rule.conditions
                )
            ):
                return rule
        return None

    def api_of(self, request: Request) -> str | None:
        rules = self.rules_for(request.host, request.port)
        named = [rule.api for rule in rules.apis if may_match(rule, request)]
        api = next((each for each in named if each != "none"), "none") if named else rules.api
        return None if api == "none" or not request.method else api

    def limits_on(self, request: Request, key: str) -> list[list[Rule]]:
        """For each reading of the path, the rules that say what its `push` or `tools` may be, if any allow rule does."""
        rules = self.rules_for(request.host, request.port)
        having = [
            rule for rule in rules.conditional if key in dict(rule.conditions) and rule not in rules.deny
        ]
        readings = _readings(request, tuple(path.text for rule in having for path in rule.paths or ()))
        groups = ([rule for rule in having if _resembles(rule, request, *each)] for each in readings.items())
        return [
            group for group in groups if any(rule not in rules.ask or rule in rules.allow for rule in group)
        ]

    def vet(self, request: Request, decision: Decision, address: Address) -> Decision | None:
        """The refusal, if an allowed request may not go to the address that its host resolved to."""
        for destination in destinations(address):
            rules = self.rules_for(str(destination), request.port)
            for reading, path in _readings(request, rules.patterns).items() if rules.deny else ():
                if refusal := _denied(request, rules, reading, path):
                    return refusal
        scope = scope_of(address)
        if scope is Scope.FORBIDDEN:
            message = f"{request.host} is a link-local or cloud metadata address."
            return deny(Reason.PRIVATE_ADDRESS, message)
        if scope is Scope.PRIVATE and not decision.private:
            return on_private_network(request, decision)
        return None

    def decide_host(self, host: str, port: int | None = None) -> Decision:
        """Whether any request at all could go to a host. This is the verdict that a name lookup gets."""

        def matching(rules: Iterable[Rule]) -> list[Rule]:
            return [r for r in rules if r.host.matches_host(host) and (not port or r.host.matches_port(port))]

        policy = self.policy
        if policy.mode == "none":
            return deny(Reason.NOT_ALLOWED, "This sandbox has no network.", policy.mode_origin)
        for rule in matching(policy.deny):
            if not (rule.methods or rule.paths or rule.conditions) and (port or rule.host.ports is None):
                return _denied_by(rule, host)
        for rule in matching((*policy.allow, *policy.ask)):
            return Decision("allow", Reason.ALLOWED_BY_RULE, rule.origin)
        for rule in matching(rule for _, rule in self._bindings):
            return Decision("allow", Reason.ALLOWED_BY_SECRET, rule.origin)
        if policy.mode == "public":
            return Decision("allow", Reason.ALLOWED_BY_MODE, policy.mode_origin)
        return self._asked_by_task(host) or deny(Reason.NOT_ALLOWED, f"No rule allows {host}.")

    def _asked_by_task(self, host: str) -> Decision | None:
        task_network = self.policy.task_network
        origin = task_network.public or next(
            (rule.origin for rule in task_network.hosts if rule.host.matches_host(host)), None
        )
        return Decision("allow", Reason.ALLOWED_BY_TASK, origin) if origin else None

    def decide_tunnel(self, host: str, port: int) -> Decision | None:
        """The verdict on a connection that is not read. None if it has to be HTTP."""
        policy, rules = self.policy, self.rules_for(host, port)
        any_tcp = policy.task_network.any_tcp and port not in WEB_PORTS and not rules.bindings
        if policy.mode == "none" or not (rules.tunnels or any_tcp):
            return None
        request = Request(host, port, "", "")
        if rules.deny:  # even one with methods or paths, as nothing here could enforce those
            return _denied_by(rules.deny[0], request)
        if not rules.tunnels:
            decision = Decision("allow", Reason.ALLOWED_BY_TASK, policy.task_network.public, protocol="tcp")
        else:
            first, private = rules.tunnels[0], any(rule.opens_private for rule in rules.tunnels)
            limited = frozenset((rule, None) for rule in rules.tunnels if rule.limit)
            decision = Decision(
                "allow",
                Reason.ALLOWED_BY_RULE,
                first.origin,
                private=private,
                protocol=first.protocol,
                limited=limited,
            )
        return self._vet_literal(request, decision)

    def _vet_literal(self, request: Request, decision: Decision) -> Decision:
        address = as_address(request.host)
        if address is None or self.policy.upstream.route(request.host, request.port):
            return decision
        return self.vet(request, decision, address) or decision

    def _rules_for(self, host: str, port: int) -> HostRules:
        policy = self.policy
        matching = [rule for rule in policy.allow if rule.host.matches_host(host)]
        named = [rule for rule in matching if rule.protocol == "http"]
        tunnels = tuple(rule for rule in matching if rule.protocol != "http" and rule.host.matches_port(port))
        bound = [(secret, rule) for secret, rule in self._bindings if rule.host.matches_host(host)]
        denials = tuple(rule for rule in policy.deny if rule.host.matches(host, port))
        allowances = tuple(rule for rule in named if rule.host.matches_port(port))
        bindings = tuple((secret, rule) for secret, rule in bound if rule.host.matches_port(port))
        asked = tuple(rule for rule in policy.ask if rule.host.matches(host, port))
        rules = (*denials, *allowances, *(rule for _, rule in bindings))
        patterns = tuple({path.text for rule in rules for path in rule.paths or ()})
        conditional = tuple(rule for rule in (*rules, *asked) if rule.conditions)
        apis = tuple(rule for rule in (*rules, *asked) if rule.api)
        return HostRules(
            denials,
            allowances,
            bindings,
            not named,
            patterns,
            tunnels,
            conditional,
            asked,
            apis,
            known_api(host),
        )

    def _decide_as_read(self, request: Request, rules: HostRules, reading: Reading, path: str) -> Decision:
        if refusal := _denied(request, rules, reading, path):
            return refusal

        def applies(rule: Rule) -> bool:
            return (
                _has_method(rule, request)
                and (rule.paths is None or any(pattern.matches(path, reading) for pattern in rule.paths))
                and all(
                    key in LIMITS or dict(request.facts).get(key, values) <= values
                    for key, values in rule.conditions
                )
            )

        bound = [(secret, rule) for secret, rule in rules.bindings if applies(rule)]
        secrets = frozenset(secret.name for secret, _ in bound if request.tls)
        if rules.bindings_allow:
            reason, allowing = Reason.ALLOWED_BY_SECRET, [rule for _, rule in bound]
        else:
            reason, allowing = Reason.ALLOWED_BY_RULE, list(filter(applies, rules.allow))
        limited = frozenset[tuple[Rule, str | None]](
            [
                *((rule, None) for rule in allowing if rule.limit and not rules.bindings_allow),
                *((rule, s.name) for s, rule in bound if rule.limit),
            ]
        )
        withheld = frozenset[str]().union(
            *(rule.withhold for rule in (*allowing, *(rule for _, rule in bound)))
        )
        if allowing:
            private = any(rule.opens_private for rule in allowing)
            follow = frozenset[str]().union(*(rule.follow for rule in allowing))
            return Decision(
                "allow",
                reason,
                allowing[0].origin,
                secrets=secrets,
                private=private,
                follow=follow,
                limited=limited,
                withheld=withheld,
            )
        if self.policy.mode == "public":
            return Decision(
                "allow",
                Reason.ALLOWED_BY_MODE,
                self.policy.mode_origin,
                secrets=secrets,
                limited=limited,
                withheld=withheld,
            )
        if asked := self._asked_by_task(request.host):
            return asked
        return deny(Reason.NOT_ALLOWED, f"No rule allows {request}.")


def may_match(rule: Rule, request: Request) -> bool:
    """Whether any server could take the request for one that the rule names."""
    readings = _readings(request, tuple(path.text for path in rule.paths or ()))
    return rule.host.matches(request.host, request.port) and any(
        _resembles(rule, request, *reading) for reading in readings.items()
    )


def on_private_network(request: Request, decision: Decision) -> Decision:
    return deny(Reason.PRIVATE_ADDRESS, f"{request.host} is on a private network.", decision.rule)


def ambiguous(request: Request, rule: str | None) -> Decision:
    message = (
        f"{request}: servers read this path in different ways, and the policy does not cover them all. "
        "Send it without dot segments, doubled or escaped slashes, semicolons and needless escapes."
    )
    return deny(Reason.AMBIGUOUS_PATH, message, rule)


def _readings(request: Request, patterns: tuple[str, ...]) -> dict[Reading, str]:
    return readings_of(as_sent(request.path), patterns) if patterns else {AS_SENT: request.path}


def _has_method(rule: Rule, request: Request) -> bool:
    return rule.methods is None or request.method.upper() in rule.methods


def _resembles(rule: Rule, request: Request, reading: Reading, path: str) -> bool:
    return _has_method(rule, request) and (
        rule.paths is None or any(pattern.resembles(path, reading) for pattern in rule.paths)
    )


def _denied(request: Request, rules: HostRules, reading: Reading, path: str) -> Decision | None:
    for rule in rules.deny:
        if not request.method or (
            _resembles(rule, request, reading, path)
            and all(touches(key, values, dict(request.facts).get(key, ())) for key, values in rule.conditions)
        ):
            return _denied_by(rule, request)
    return None


def _denied_by(rule: Rule, what: object) -> Decision:
    # The message goes to the sandbox, which has no business knowing the host's folders.
    message = f"{what} is denied by the rule at {rule.origin.rpartition('/')[2]}."
    return Decision("deny", Reason.DENIED_BY_RULE, rule.origin, message, status=rule.status, quiet=rule.quiet)
