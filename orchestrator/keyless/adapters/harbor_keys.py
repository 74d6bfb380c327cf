"""Which of the values that Harbor hands to its agents are keys, and where each may go."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from urllib.parse import urlsplit

from harbor.agents.agent_auth_resolution import PROVIDERS
from harbor.utils.env import is_sensitive_env_key

from keyless.spec.errors import UsageError
from keyless.spec.plan import Plan
from keyless_policies.decide import Judge
from keyless_policies.load import load_policy
from keyless_policies.model import Policy, Secret

_PRESETS = ("anthropic", "openai", "gemini", "openrouter")
_PROVIDER_OF = {
    **{
        name: provider
        for provider, access in reversed(PROVIDERS.items())
        for name in access.api_key_candidate_names
    },
    **{name: provider for provider in _PRESETS for name in PROVIDERS[provider].api_key_candidate_names},
    **dict.fromkeys(("ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"), "anthropic"),
    "CODEX_API_KEY": "openai",
}
_SHORTEST_KEY = 12
_PATH_OR_WORDS = re.compile(r"(/[\w.-]{1,24})+/?|[a-z_-]+|[A-Z][a-z]+( [A-Z][a-z]+)+")


class Keys:
    """Each provider's key is known from the start, so that it gets in by no way. It is offered once Harbor passes it."""

    def __init__(self, plan: Plan, passed: Collection[str], task_file: str) -> None:
        self._task_file = task_file  # what it spells out is no secret of the user's
        self.values = dict(os.environ)
        self._own, self._passed = plan.policy.secrets, passed
        self._secrets: dict[str, Secret] = {}
        self._offered = set[str]()
        for name in _PROVIDER_OF.keys() & os.environ.keys() - {*self._own, *passed}:
            self._add(name, name, os.environ)

    def take_from(self, env: Mapping[str, str]) -> bool:
        """Those that came by Harbor's options. Whether there were any."""
        count, known = len(self._secrets), {self.values.get(name) for name in (*self._secrets, *self._own)}
        for name in _PROVIDER_OF.keys() & env.keys() - {*self._passed}:
            if env[name] not in known and env[name] not in self._task_file:
                # A task's own base URL must not lead the user's key anywhere.
                users = {
                    key: text
                    for key, text in env.items()
                    if key == name or not self._may_be_the_tasks(key, text)
                }
                self._add(name, f"HARBOR_KEY_{len(self.values)}", {**os.environ, **users})
        return len(self._secrets) > count

    def _may_be_the_tasks(self, name: str, text: str) -> bool:
        return name in self._task_file or text in self._task_file or "\\" in self._task_file

    def offer(self, names: Iterable[str]) -> bool:
        """Whether any is new."""
        self._offered |= (new := self._secrets.keys() & {*names} - self._offered)
        return bool(new)

    def added_to(self, policy: Policy, *, with_all: bool) -> Policy:
        """A key opens no host that the task's network leaves closed."""
        judge, secrets = Judge(policy), dict(policy.secrets)
        for name, secret in self._secrets.items():
            is_open = all(
                judge.decide_host(rule.host.name or "", min(rule.host.ports or {443})).allowed
                for rule in secret.to
            )
            if name in self._offered and is_open:
                secrets[name] = secret
            elif with_all:
                secrets[name] = replace(secret, phases=frozenset({"never"}))
        return replace(policy, secrets=secrets)

    def as_templates(self, env: Mapping[str, str]) -> dict[str, str]:
        """For the container's own variables, which are set before there are placeholders."""
        names = {self.values[name]: name for name in (*self._secrets, *self._own) if name in self.values}
        self.offer(names[text] for text in env.values() if text in names)
        self.refuse_others(
            "", env := {name: f"${{{names[text]}}}" if text in names else text for name, text in env.items()}
        )
        return env

    def refuse_others(self, script: str, env: Mapping[str, str], placeholders: Collection[str] = ()) -> None:
        """What is left once the known ones have become placeholders."""
        text = "\n".join([script, *env.values()])
        of_the_shell = (
            name
            for name, value in os.environ.items()
            if (is_sensitive_env_key(name) and _is_a_key(value) and value in text)
            or (
                value
                and value in env.values()
                and re.search(rf"\$\{{{re.escape(name)}[:}}]", self._task_file)
            )
        )
        given = (
            name
            for name, value in env.items()
            if is_sensitive_env_key(name)
            and _is_a_key(value)
            and not (value in self._task_file or "${" in value)
            and not any(each in value for each in placeholders)
            and not any(os.environ.get(each) == value for each in self._passed)
        )
        for name in (each for each in chain(of_the_shell, given) if each not in self._passed):
            raise UsageError(
                f"Harbor would hand {name} to the sandbox, and keyless does not know its hosts. "
                f"Export it and bind it with --ek secret={name}=HOST, or if it is no secret, pass --ek pass_env={name}"
            )

    def _add(self, variable: str, name: str, env: Mapping[str, str]) -> None:
        access, value = PROVIDERS[provider := _PROVIDER_OF[variable]], env[variable]
        chosen = [env[each] for each in access.base_url_candidate_names if env.get(each)]
        if provider in _PRESETS and all(
            urlsplit(url).netloc == urlsplit(access.base_url).netloc for url in chosen
        ):
            rules = next(iter(load_policy({"use": provider}).secrets.values())).to
        else:
            urls = (urlsplit(url) for url in chosen or access.base_urls.values())
            api = {"api": provider} if provider in _PRESETS else {}
            places = [
                {"host": f"{url.hostname}:{url.port or 443}", **api} for url in urls if url.scheme == "https"
            ]
            rules = load_policy({"secrets": {name: {"to": places}}}).secrets[name].to if places else ()
        if rules and len(value) >= _SHORTEST_KEY:
            self.values[name] = value
            self._secrets[name] = replace(
                load_policy({"secrets": {name: {"to": "unused.invalid"}}}).secrets[name], to=rules
            )


def _is_a_key(value: str) -> bool:
    return len(value) >= _SHORTEST_KEY and not _PATH_OR_WORDS.fullmatch(value)
