"""Points a container's pip, uv and npm at the user's registries, with placeholders where they would log in."""

import base64
import netrc
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote, urlsplit

from keyless.host.registries import Resolved, configured, npm_settings, public
from keyless_gateway import could_be_a_key
from keyless_policies.decide import Judge, Request
from keyless_policies.errors import PolicyError
from keyless_policies.model import Policy

_NPM_CONFIG, _PIP_CONFIG = "/etc/keyless/npmrc", "/etc/xdg/pip/pip.conf"
_NPM_LOGIN = re.compile(r"(//.+):(_authToken|_auth|_password)")


def client_variables(
    client: str, variables: Mapping[str, str], logins: Mapping[str, str] = {}
) -> dict[str, str]:
    """`logins` has what stands before the @, by a registry's URL."""
    own = configured(client, variables)
    urls = {
        key: public(url).replace("//", f"//{logins[url]}@" if url in logins else "//", 1)
        for key, url in own.items()
    }
    main, extra = urls.pop("", ""), " ".join(urls.values())
    plain = " ".join(urlsplit(url).netloc for url in (main, *urls.values()) if url.startswith("http://"))
    wanted = {
        "pip": {
            "PIP_INDEX_URL": main,
            "UV_DEFAULT_INDEX": main,
            "PIP_EXTRA_INDEX_URL": extra,
            "UV_INDEX": extra,
            "PIP_TRUSTED_HOST": plain,
        },
        "npm": {"NPM_CONFIG_REGISTRY": main},
    }
    return {name: value for name, value in wanted.get(client, {}).items() if value}


def client_settings(
    resolved: Resolved, placeholders: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, bytes]]:
    """Variables, and files by their paths."""
    policy, host, env = resolved.policy, resolved.host_variables, dict[str, str]()
    npm = list(_npm_logins(resolved, placeholders))
    if "pip" in resolved.urls:
        offers = {url: _secret_for(policy, url, url) for url in configured("pip", host).values()}
        logins = {
            url: _pip_login(url, placeholders[name], host)
            for url, name in offers.items()
            if name in placeholders
        }
        env |= client_variables("pip", host, logins)
    pip = [
        f"{name[4:].lower().replace('_', '-')} = {text}"
        for name, text in env.items()
        if name.startswith("PIP_")
    ]
    if "npm" in resolved.urls:
        npm += [f"{scope}:registry={public(url)}" for scope, url in configured("npm", host).items() if scope]
        env |= {
            **client_variables("npm", host),
            "NPM_CONFIG_AUDIT": "false",
            "NPM_CONFIG_UPDATE_NOTIFIER": "false",
        }
    if npm:
        env["NPM_CONFIG_GLOBALCONFIG"] = _NPM_CONFIG
    files = {_NPM_CONFIG: npm, **({_PIP_CONFIG: ["[global]", *pip]} if pip else {})}
    return env, {path: "".join(f"{line}\n" for line in lines).encode() for path, lines in files.items()}


def logins_left_out(resolved: Resolved) -> Iterator[str]:
    urls = [url for each in resolved.urls.values() for url in each]
    logins = [
        f"https:{match[1]}"
        for key in npm_settings(resolved.host_variables)
        if (match := _NPM_LOGIN.fullmatch(key))
    ]
    for url in dict.fromkeys(urls):
        has_login = "@" in urlsplit(url).netloc or any(f"{url}/".startswith(login) for login in logins)
        if has_login and not _secret_for(resolved.policy, url, ""):
            name = urlsplit(url).hostname
            yield f"the password for {name} stays out: broker it with --secret NAME={name}"


def _npm_logins(resolved: Resolved, placeholders: Mapping[str, str]) -> Iterator[str]:
    own = npm_settings(resolved.host_variables) if placeholders else {}
    places = [match[1] for key in own if (match := _NPM_LOGIN.fullmatch(key))]
    places += [
        public(url).removeprefix("https:") for url in resolved.urls.get("npm", ()) if url.startswith("https:")
    ]
    for place in dict.fromkeys(each.rstrip("/") + "/" for each in places):
        its = {
            key.rpartition(":")[2]: text
            for key, text in own.items()
            if key.rpartition(":")[0].rstrip("/") == place[:-1]
        }
        if (
            name := _secret_for(resolved.policy, f"https:{place}", " ".join(its.values()))
        ) not in placeholders:
            continue
        user = its.get("username", "")
        with suppress(ValueError):
            name_part, colon, _ = (
                base64.b64decode(its.get("_auth", ""), validate=True).decode().partition(":")
            )
            user = user or name_part * bool(colon)
        if user and "_authToken" not in its and not could_be_a_key(user.encode()):
            yield f"{place}:_auth={base64.b64encode(f'{user}:{placeholders[name]}'.encode()).decode()}"
        else:
            yield f"{place}:{'_auth' if '_auth' in its and '_authToken' not in its else '_authToken'}={placeholders[name]}"


def _pip_login(url: str, placeholder: str, host: Mapping[str, str]) -> str:
    place, key = urlsplit(url), quote(placeholder, "")
    user = place.username or ""
    with suppress(OSError, netrc.NetrcParseError):
        user = user or quote(
            (netrc.netrc(host.get("NETRC")).authenticators(place.hostname or "") or [""])[0], ""
        )
    is_the_key = could_be_a_key(user.encode())
    return f"{key}:" if is_the_key else f"{user or '__token__'}:{key}"


def _secret_for(policy: Policy, url: str, mentions: str) -> str:
    """One that is bound there: best, one whose variable the user's own settings mention."""
    try:
        bound = Judge(policy).decide(Request.from_url("GET", public(url).rstrip("/") + "/package")).secrets
    except PolicyError:
        return ""
    named = set(re.findall(r"\$\{(\w+)", mentions))
    usable = sorted(name for name in bound if policy.secrets[name].variables == (name,))
    return max(
        usable,
        key=lambda name: bool({name, getattr(policy.secrets[name].source, "variable", "")} & named),
        default="",
    )
