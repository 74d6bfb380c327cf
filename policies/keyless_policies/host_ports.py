"""What `--host-port` adds to a policy."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from keyless_policies.hosts import LOCALHOST, HostPattern, is_localhost
from keyless_policies.model import Policy, Rule

HOST_PORT_ORIGIN = "--host-port"


def with_host_ports(policy: Policy, ports: Collection[int]) -> Policy:
    """A port carries anything, unless rules name it. Then those say what it carries."""

    def opened(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
        return tuple(replace(rule, private=True) if rule.host.name == LOCALHOST else rule for rule in rules)

    if not ports:
        return policy
    named = [rule.host for rule in _open_rules(policy)]
    tunnels = (
        Rule(HostPattern.parse(f"{LOCALHOST}:{port}"), HOST_PORT_ORIGIN, private=True, protocol="tcp")
        for port in ports
        if not any(pattern.matches(LOCALHOST, port) for pattern in named)
    )
    secrets = {name: replace(secret, to=opened(secret.to)) for name, secret in policy.secrets.items()}
    return replace(policy, allow=(*opened(policy.allow), *tunnels), ask=opened(policy.ask), secrets=secrets)


def idle_rules(policy: Policy, ports: Collection[int]) -> Iterator[str]:
    """A word on each rule that no connection from a sandbox can meet."""
    for rule in _open_rules(policy):
        pattern = rule.host
        host = str(pattern.network[0]) if pattern.network else pattern.name or ""
        if is_localhost(host) and not any(pattern.matches(LOCALHOST, port) for port in ports):
            port = max(pattern.ports or (), default="PORT")
            name = "" if host == LOCALHOST else f", and write {LOCALHOST}:{port} in the rule"
            yield (
                f"{rule.origin}: {pattern.text} is the sandbox itself, so this rule does nothing. "
                f"To reach that port on the host, pass --host-port {port}{name}"
            )


def _open_rules(policy: Policy) -> list[Rule]:
    return [*policy.allow, *policy.ask, *(rule for secret in policy.secrets.values() for rule in secret.to)]
