"""The variables and files that point a sandbox's clients at its gateway and its placeholders."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile

from keyless.host.registries import Resolved
from keyless.host.registry_clients import client_settings
from keyless.sandbox import programs
from keyless.spec.command import USUAL_PATH
from keyless.spec.furniture import GIT_CONFIG, HOME
from keyless_certs import trust
from keyless_policies.model import Policy, Rule

NETWORK_VARIABLES = {**trust.VARIABLES, "GIT_CONFIG_SYSTEM": programs.SYSTEM_GIT_CONFIG}


def variables(image_env: Mapping[str, str]) -> dict[str, str]:
    return {
        **NETWORK_VARIABLES,
        "HOME": HOME,
        "PATH": f"{HOME}/.local/bin:{image_env.get('PATH', USUAL_PATH)}",
        "LANG": image_env.get("LANG", "C.UTF-8"),
        "NPM_CONFIG_PREFIX": f"{HOME}/.local",
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
        "PYTHONPATH": ":".join(filter(None, [programs.PYTHON_FOLDER, image_env.get("PYTHONPATH")])),
    }


@dataclass(frozen=True)
class ForClients:
    """What follows from a policy, and changes with it."""

    env: Mapping[str, str]
    files: Mapping[str, bytes]

    @classmethod
    def of(cls, resolved: Resolved, placeholders: Mapping[str, str]) -> "ForClients":
        env, files = client_settings(resolved, placeholders)
        files |= {
            GIT_CONFIG: _git_config(resolved.policy, placeholders).encode(),
            programs.DEFAULTS: programs.defaults({**trust.VARIABLES, **env}),
        }
        return cls(env, files)


def _git_config(policy: Policy, placeholders: Mapping[str, str]) -> str:
    """Git reads no token from the environment, so a helper offers each secret's placeholder to its hosts."""
    lines = ["[user]\n\tname = keyless sandbox\n\temail = sandbox@keyless.invalid", "[safe]\n\tdirectory = *"]
    offers = {
        (url, name): None
        for name, secret in policy.secrets.items()
        if secret.variables == (name,) and name in placeholders
        for rule in secret.to
        for url in _urls(rule)
    }
    for url, name in sorted(offers, key=lambda offer: -offer[0].count("/")):
        helper = f'!f() {{ printf "username=x-access-token\\npassword=%s\\n" "{placeholders[name]}"; }}; f'
        lines.append(f"[credential {json.dumps(url)}]\n\thelper = {json.dumps(helper)}")
    for host in dict.fromkeys(_hosts_without_ssh(policy)):
        starts = "".join(
            f"\n\tinsteadOf = {each}"
            for each in (f"git@{host}:", f"ssh://git@{host}/", f"git+ssh://git@{host}/")
        )
        lines.append(f'[url "https://{host}/"]{starts}')
    return "\n".join(lines) + "\n"


def _hosts_without_ssh(policy: Policy) -> Iterator[str]:
    """No key for ssh is inside, so its URLs go by HTTPS, unless a rule opens ssh's port."""
    tunnels = [rule.host for rule in policy.allow if rule.protocol == "tcp"]
    for pattern in (
        rule.host for rule in (*(each for one in policy.secrets.values() for each in one.to), *policy.allow)
    ):
        host = pattern.name
        if (
            host
            and not pattern.below
            and pattern.matches_port(443)
            and not any(each.matches(host, 22) for each in tunnels)
        ):
            yield host


def _urls(rule: Rule) -> list[str]:
    """The URL prefixes, as git matches them, of the repositories that a rule can cover."""
    pattern = rule.host
    if pattern.network and pattern.network.num_addresses > 1:
        return []
    host = pattern.name or pattern.text.rsplit(":", 1)[0]
    # In git, a star stands for one label.
    hosts = ["*." * depth + host for depth in (1, 2, 3)] if pattern.below else [host]
    ports = sorted((pattern.ports or {443}) - {80})
    folders = {_repository_prefix(path.text) for path in rule.paths or ()} or {""}
    return [
        f"https://{host}:{port}{folder}" for host in hosts for port in ports for folder in sorted(folders)
    ]


def _repository_prefix(pattern: str) -> str:
    fixed = takewhile(lambda part: part and "*" not in part and part != "info", pattern.split("/")[1:3])
    return "".join(f"/{part}" for part in fixed)
