"""The variables and files that point a sandbox's clients at its gateway and its placeholders."""

import json
from collections.abc import Mapping
from itertools import takewhile

from keyless.host.registries import NPM_CONFIG, Resolved
from keyless.spec.command import USUAL_PATH
from keyless.spec.furniture import HOME
from keyless_certs import trust
from keyless_policies.model import Policy, Rule

GIT_CONFIG = "/etc/keyless/gitconfig"


NETWORK_VARIABLES = {**trust.VARIABLES, "GIT_CONFIG_SYSTEM": GIT_CONFIG}


def variables(image_env: Mapping[str, str]) -> dict[str, str]:
    return {
        **NETWORK_VARIABLES,
        "HOME": HOME,
        "PATH": f"{HOME}/.local/bin:{image_env.get('PATH', USUAL_PATH)}",
        "LANG": image_env.get("LANG", "C.UTF-8"),
        "NPM_CONFIG_PREFIX": f"{HOME}/.local",
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
    }


def policy_files(resolved: Resolved) -> dict[str, bytes]:
    return {GIT_CONFIG: git_config(resolved.policy).encode(), NPM_CONFIG: resolved.npm_config.encode()}


def git_config(policy: Policy) -> str:
    """Git reads no token from the environment, so a helper offers each secret's placeholder to its hosts."""
    lines = [
        "[user]\n\tname = keyless sandbox\n\temail = sandbox@keyless.invalid",
        "[safe]\n\tdirectory = *",
        "[include]\n\tpath = /etc/gitconfig",
    ]
    offers = {
        (url, name): None
        for name, secret in policy.secrets.items()
        if secret.variables == (name,)
        for rule in secret.to
        for url in _urls(rule)
    }
    for url, name in sorted(offers, key=lambda offer: -offer[0].count("/")):
        helper = f'!f() {{ printf "username=x-access-token\\npassword=%s\\n" "${name}"; }}; f'
        lines.append(f"[credential {json.dumps(url)}]\n\thelper = {json.dumps(helper)}")
    return "\n".join(lines) + "\n"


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
