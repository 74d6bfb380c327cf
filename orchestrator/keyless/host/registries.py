"""Finds the registries that pip, npm and apt use, and turns a policy's `registries` into rules."""

import configparser
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import platformdirs

from keyless.spec.errors import UsageError
from keyless_policies.decide import Request
from keyless_policies.errors import PolicyError
from keyless_policies.hosts import HostPattern
from keyless_policies.model import Policy, Rule
from keyless_policies.paths import PathPattern

# Each prints a client's own defaults. The second line for pip is where that index keeps its files.
QUESTIONS = {
    "pip": """python3 -c "from pip._internal.models.index import PyPI as i
print(i.simple_url, 'https://' + i.file_storage_domain)" """,
    "npm": "HOME=/nonexistent npm config get registry",
    "apt": "cd /etc/apt; cat sources.list sources.list.d/*.list sources.list.d/*.sources; true",
}
_CONDA = (
    "PYTHONPATH=/tmp/installer python3 -c \"import rattler; print(rattler.Channel('conda-forge').base_url)\""
)
EVERY_QUESTION = "".join(f"({each}) 2>/dev/null; echo; " for each in (*QUESTIONS.values(), _CONDA))
OUR_APT = "our apt"
_PACKAGE_FILES = tuple(f"/**/*{end}" for end in (".whl", ".whl.metadata", ".tar.gz", ".zip"))


@dataclass
class Resolved:
    policy: Policy
    host_variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    urls: dict[str, list[str]] = field(default_factory=dict, repr=False)  # by client


async def resolve(
    policy: Policy, variables: Mapping[str, str], ask: Callable[[str], Awaitable[bytes]]
) -> Resolved:
    """`ask` gives a client's answer to its question. What the sandbox's own image says opens no private address."""
    found = Resolved(policy, variables)
    rules = []
    for registry in policy.registries:
        client, own = registry.client, configured(registry.client, variables)
        places = [(url, registry.paths, True) for url in own.values()]
        if client == "apt":
            ours = _apt_urls((await ask(OUR_APT)).decode(errors="replace"))
            hosts = {urlsplit(url).hostname for url in (*own, *ours)}
            sources = (await ask("apt")).decode(errors="replace")
            places = [(url, registry.paths, urlsplit(url).hostname in hosts) for url in _apt_urls(sources)]
        elif "" not in own:
            index, *storage = (await ask(client)).decode(errors="replace").split()
            places += [(index, registry.paths, True), *((url, _PACKAGE_FILES, True) for url in storage)]
        for url, paths, private in places:
            rules.append(
                replace(
                    _rule(url, paths, registry.origin),
                    methods=registry.methods,
                    private=private,
                    follow=registry.follow,
                )
            )
            if (
                client == "pip" and url in own.values()
            ):  # a lock file names the files without asking the index
                files = tuple(map(PathPattern.parse, _PACKAGE_FILES))
                rules.append(replace(rules[-1], paths=files, follow=registry.follow - {"links"}))
        found.urls[client] = [url for url, _, _ in places]
    found.policy = replace(policy, allow=(*policy.allow, *rules)) if rules else policy
    return found


def urls_in(answers: bytes) -> list[str]:
    """To EVERY_QUESTION."""
    text = answers.decode(errors="replace")
    return [
        *_apt_urls(text),
        *(url for line in text.splitlines() if line.startswith("http") for url in line.split()),
    ]


def rules_for_builds(variables: Mapping[str, str], defaults: Iterable[str]) -> Iterator[Rule]:
    """They let a build read from these registries, and the user's own, even at a private address."""
    places: list[tuple[str, tuple[str, ...]]] = []
    places += [(url, ("/**",)) for client in ("pip", "npm") for url in configured(client, variables).values()]
    places += [(urljoin(url, "/"), _PACKAGE_FILES) for url in configured("pip", variables).values()]
    places += [(urljoin(url, "/"), ("/**",)) for url in (*configured("apt", variables), *defaults)]
    for url, paths in dict.fromkeys(places):
        yield replace(
            _rule(url, paths, "a package registry"), methods=frozenset({"GET", "HEAD"}), private=True
        )


def configured(client: str, variables: Mapping[str, str]) -> dict[str, str]:
    """The URLs in the user's own configuration. The main one has the empty key."""
    if client == "apt":
        files = [Path("/etc/apt/sources.list"), *Path("/etc/apt/sources.list.d").glob("*")]
        urls = {url: url for url in _apt_urls("\n".join(map(_text, files)))}
    else:
        urls = _pip_indexes(variables) if client == "pip" else _npm_registries(variables)
    return {
        key: url.strip()
        for key, url in urls.items()
        if url.strip().lower().startswith(("http://", "https://"))
    }


def _rule(url: str, paths: tuple[str, ...], origin: str) -> Rule:
    try:
        where = Request.from_url("GET", url)
        patterns = tuple(PathPattern.parse(where.path.rstrip("/") + path) for path in paths)
        host = f"[{where.host}]" if ":" in where.host else where.host
        return Rule(HostPattern.parse(f"{host}:{where.port}"), origin, paths=patterns)
    except (PolicyError, ValueError) as error:
        raise UsageError(f"{origin}: the registry {public(url)} cannot be used: {error}") from None


def _pip_indexes(variables: Mapping[str, str]) -> dict[str, str]:
    chosen = variables.get("PIP_CONFIG_FILE")
    users = [Path.home() / ".pip", platformdirs.user_config_path("pip"), Path.home() / ".config/pip"]
    files = [folder / "pip.conf" for folder in (Path("/etc/xdg/pip"), Path("/etc"), *users)]
    options: dict[str, str] = {}
    for path in [] if chosen == os.devnull else [*files[:2], Path(chosen)] if chosen else files:
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(_text(path))
        except configparser.Error:
            raise UsageError(f"{path} is not a valid pip configuration file: see `pip config list`") from None
        for section in filter(parser.has_section, ("global", "install")):
            options |= {name.replace("_", "-"): value for name, value in parser.items(section)}
    names = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
    main = next(filter(None, map(variables.get, names)), options.get("index-url", ""))
    extra = variables.get("PIP_EXTRA_INDEX_URL", options.get("extra-index-url", ""))
    return {"": main, **{url: url for url in extra.split()}}


def npm_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """The user's own, with their variables as written."""
    variables = {name.lower(): value for name, value in variables.items()}
    text = _text(Path(variables.get("npm_config_userconfig") or Path.home() / ".npmrc"))
    lines = re.findall(r"""^[ \t]*([@/\w][^\s=]*)[ \t]*=[ \t]*["']?([^\s"']+)""", text, re.MULTILINE)
    return {**dict(lines), **({"registry": url} if (url := variables.get("npm_config_registry")) else {})}


def _npm_registries(variables: Mapping[str, str]) -> dict[str, str]:
    settings = npm_settings(variables).items()
    return {
        key.rpartition(":")[0]: url for key, url in settings if re.fullmatch(r"(@[\w.-]+:)?registry", key)
    }


def _apt_urls(sources: str) -> Iterator[str]:
    lines = re.findall(r"^[ \t]*(?:deb|deb-src|URIs:)[ \t][^#\n]*", sources, re.MULTILINE | re.IGNORECASE)
    yield from dict.fromkeys(url for line in lines for url in re.findall(r"https?://\S+", line))


def public(url: str) -> str:
    return re.sub(r"//[^/]*@", "//", url, count=1)


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("utf-8-sig", errors="replace")
    return ""
