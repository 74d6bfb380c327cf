"""Chooses how an agent signs in, from what the host has set."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from pydantic import TypeAdapter

from keyless.agents import documents
from keyless.spec.agent import Agent, Login
from keyless.spec.errors import UsageError
from keyless.spec.settings import Settings
from keyless.spec.templates import fill, interpolate
from keyless_policies.hosts import LOCALHOST
from keyless_policies.model import AWS_VARIABLES, Fitting
from keyless_policies.options import BaseUrl

_NO_KEY = "none"


@dataclass(frozen=True)
class SignedIn:
    agent: Agent  # with its login's rules, variables and files
    fitting: Fitting | None = None
    host_port: int | None = None  # of a base URL on the host's loopback
    lasting: Mapping[str, str] = field(
        default_factory=dict
    )  # options that keep this key and its host together
    note: str = ""
    problem: str = ""  # it matters only once a sandbox starts


def sign_in(agent: Agent, settings: Settings, host: Mapping[str, str], provided: Collection[str]) -> SignedIn:
    """`provided` are the secrets that the user's own policy has a word on."""
    host = {name: value.strip() for name, value in host.items()}
    provider = (settings.model or "").partition("/")[0]
    name = settings.auth or next(
        (each.name for each in agent.logins if provider in (each.name, *each.providers)), None
    )
    offered = [login for login in agent.logins if name in (None, login.name)]
    if settings.auth and not offered:
        names = ", ".join(dict.fromkeys(login.name for login in agent.logins)) or "none"
        raise UsageError(f"{agent.name} has no login {settings.auth!r}. Its logins are: {names}")
    if not offered:
        if settings.base_url:
            raise UsageError(f"{agent.name} has no `logins`, so it takes no base URL")
        return SignedIn(agent)
    wanted = [
        each for each in offered if settings.auth or all(_is_on(host.get(name, "")) for name in each.when)
    ]
    ready = [each for each in wanted if each.secret in provided]
    ready += [each for each in wanted if "from" in each.details or host.get(_variable_of(each))]
    login = (ready or wanted or offered)[0]
    if settings.base_url and len({each.url for each in ready if not each.when}) > 1:
        raise UsageError(
            f"say which key goes to {settings.base_url}: pass --auth {' or '.join(each.name for each in ready)}"
        )
    from_host = {name: interpolate(text, host) for name, text in login.from_host.items()}
    usual, base_url = fill(login.url, from_host), settings.base_url or _base_url_of(login, host)
    place = urlsplit(base_url := base_url or usual)
    if place.hostname in ("127.0.0.1", "::1"):
        base_url = (place := place._replace(netloc=LOCALHOST + f":{place.port}" * bool(place.port))).geturl()
    has_key = place.scheme == "https"
    known = {**from_host, "BASE_URL": base_url, **({} if has_key else {login.secret: _NO_KEY})}
    set_ups = [agent, login, *[login.with_base_url] * (base_url != usual)]
    env = {name: fill(text, known) for each in set_ups for name, text in each.env.items()}
    env |= {name: text for name, text in known.items() if text and name != "BASE_URL"}
    files = [(path, fill(text, known)) for each in set_ups for path, text in each.files.items()]
    use = [*agent.use, *(fill(each, from_host) for each in login.use)]
    ways = " or ".join(dict.fromkeys(map(_variable_of, wanted or offered)))
    how = f"signs in with {login.secret}" if has_key else "gets no key, as keys go only over TLS, and runs"
    return SignedIn(
        agent.model_copy(update={"env": env, "files": documents.joined(files), "use": use}),
        Fitting(fill(login.api, from_host), login.secret * has_key, login.details, usual, base_url),
        (place.port or (443 if has_key else 80)) if place.hostname == LOCALHOST else None,
        {"auth": login.name, "base_url": base_url} if base_url != usual else {},
        f"{agent.name} {how} at {base_url}",
        ""
        if ready or not has_key
        else f"{agent.name} has no login, as {_variable_of(login)} is not set. Export {ways}",
    )


def _is_on(value: str) -> bool:
    return value.lower() not in ("", "0", "false", "no", "off")


def _variable_of(login: Login) -> str:
    return AWS_VARIABLES[0] if login.details.get("type") == "aws-sigv4" else login.secret


def _base_url_of(login: Login, host: Mapping[str, str]) -> str:
    try:
        url = interpolate(login.base_url, host)
        return url and TypeAdapter(BaseUrl).validate_python(url)
    except ValueError:
        raise UsageError(
            f"{login.base_url}: write it as https://HOST[:PORT][/PATH], with no password or query"
        ) from None
