"""What each phase of a trial may reach, and the variables that it gets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from keyless.spec.errors import TaskError
from keyless.trials.config import Network
from keyless.trials.environment import Environment
from keyless.trials.task import Step
from keyless_policies.hosts import HostPattern
from keyless_policies.model import Mode, Policy, Rule, Secret, TaskNetwork

SETUP, AGENT, VERIFIER = "setup", "agent", "verifier"

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


@dataclass(frozen=True)
class Phases:
    user: Policy
    environment: Environment
    default_network: str

    @property
    def secrets(self) -> dict[str, Secret]:
        return {
            name: replace(each, phases=each.phases or frozenset({AGENT}))
            for name, each in self.user.secrets.items()
        }

    @property
    def verifier_has_secrets(self) -> bool:
        """Of its own, which what the agent left running must not get at."""
        return any(each.usable_in(VERIFIER) and not each.usable_in(AGENT) for each in self.secrets.values())

    def network(self, phase: str, step: Step) -> Network:
        """Its mode is None where the task says nothing."""
        own = {AGENT: step.agent, VERIFIER: step.verifier}.get(phase)
        return own if own and own.network_mode else self.environment.config

    def policy(self, phase: str, step: Step) -> Policy:
        user = self.user
        # The first policy holds every secret, so that each is known, and kept out of files, from the start.
        secrets = {
            name: each for name, each in self.secrets.items() if phase == SETUP or each.usable_in(phase)
        }
        origin = str(self.environment.folder.parent / "task.toml")
        policy = with_network(
            replace(user, secrets=secrets), self.network(phase, step), origin, self.default_network
        )
        if phase == AGENT:
            return policy
        # Where the user has narrowed a secret's host, that holds in every phase that the secret is usable in.
        narrowing = tuple(
            replace(rule, host=replace(binding.host, ports=rule.host.ports))
            if rule.host.covers_hosts_of(binding.host)
            else rule
            for secret in secrets.values()
            if secret.usable_in(phase)
            for binding in secret.to
            for rule in user.allow
            if rule.protocol == "http"
            and (rule.host.covers_hosts_of(binding.host) or binding.host.covers_hosts_of(rule.host))
        )
        mode: Mode = "none" if user.mode == "none" else "allowlist"
        fixed_by = f"the task decides what its {phase} phase reaches"
        return replace(policy, mode=mode, allow=narrowing, registries=(), fixed_by=fixed_by)

    def describe(self, phase: str, step: Step) -> dict[str, object]:
        policy, network = self.policy(phase, step), self.network(phase, step)
        secrets = {name: each for name, each in policy.secrets.items() if each.usable_in(phase)}
        rules = [
            *policy.task_network.hosts,
            *policy.allow,
            *(rule for each in secrets.values() for rule in each.to),
        ]
        hosts = [
            *dict.fromkeys(rule.host.text for rule in rules),
            *(f"{each.client}'s registries" for each in policy.registries),
        ]
        mode = "public" if policy.mode == "public" else network.network_mode or self.default_network
        if policy.mode == "none":
            mode, hosts = "no-network", []
        return {"phase": phase, "step": step.name, "network": mode, "hosts": hosts, "secrets": list(secrets)}


def with_network(user: Policy, network: Network, origin: str, default: str = "public") -> Policy:
    is_public = (network.network_mode or default) == "public"
    hosts = tuple(
        Rule(HostPattern.parse(host, default_ports=None), origin) for host in network.allowed_hosts or ()
    )
    task_network = TaskNetwork(
        hosts, origin if is_public else None, any_tcp=is_public and all(map(_is_a_presets, user.deny))
    )
    return replace(user, task_network=task_network, flags=None)


def filled(env: Mapping[str, str], known: Mapping[str, str]) -> dict[str, str]:
    """`known` holds placeholders, and what the user has named. The host's other variables are never looked at."""

    def value_of(match: re.Match[str]) -> str:
        if (
            match[1] not in known and match[0] != match.string
        ):  # as in /opt/bin:${PATH}, which Harbor leaves alone
            return match[0]
        if match[1] not in known and match[2] is None:
            raise TaskError(
                f"the task wants ${{{match[1]}}}: broker it as a secret, or name it with --env or --pass-env"
            )
        return known.get(match[1], match[2])

    for name in (name for name, text in env.items() if "\0" in name + text or "=" in name):
        raise TaskError(f"the variable {name!r} has a NUL character, or `=` in its name")
    return {name: _VARIABLE.sub(value_of, text) for name, text in env.items()}


def _is_a_presets(rule: Rule) -> bool:
    """An agent's muted telemetry is no reason to narrow what a task asked for."""
    return rule.quiet and rule.origin.startswith("preset ")
