"""Builds one policy from a file, the files that it uses, and flags. It reads no secret and runs nothing."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from keyless_policies import yamlfile
from keyless_policies.addresses import Scope, scope_of
from keyless_policies.coverage import check_bindings
from keyless_policies.errors import PolicyError
from keyless_policies.hosts import HostPattern, as_address, parse_authority
from keyless_policies.model import (
    CREDENTIAL_HEADERS,
    CommandSource,
    DotenvSource,
    EnvSource,
    Expectation,
    FileSource,
    Flags,
    Input,
    IssuedSource,
    Limit,
    Policy,
    Registry,
    Route,
    Rule,
    Secret,
    Setting,
    Source,
    Upstream,
)
from keyless_policies.paths import PathPattern
from keyless_policies.schema import (
    AllowSection,
    CaptureSection,
    DenySection,
    PolicyDocument,
    SecretSection,
    SourceSection,
)
from keyless_policies.values import Section, names_a_file

PRESETS = Path(__file__).with_name("presets")
MAX_FILES = 100


@dataclass(frozen=True)
class _Part:
    document: PolicyDocument
    source: yamlfile.Source
    folder: Path
    inputs: tuple[Input, ...] = ()

    def resolve(self, path: str) -> Path:
        return self.folder / os.path.expanduser(path)  # noqa: PTH111 - Path's raises for an unknown user


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load_policy(
    policy: str | Path | Mapping[str, object] | None = None,
    flags: Flags = Flags(),
    content: bytes | None = None,
) -> Policy:
    """Load a policy file, or a mapping of the same shape. With neither and no flags, nothing is allowed.

    `content` stands in for what the file holds.
    """
    path = Path(policy) if isinstance(policy, str | Path) else None
    top = _top(policy, content)
    own = [top, *_flag_parts(flags)]
    used: dict[Path, _Part] = {}
    for part in own:
        _follow_uses(part, [path.resolve()] if path else [], used)
    parts = [*own, *used.values()]
    with_mode = next((part for part in reversed(own) if "mode" in part.document.model_fields_set), None)
    authorities, authority_inputs = _authorities(top)
    uses = tuple(str(own[1].resolve(entry)) if names_a_file(entry) else entry for entry in flags.use)
    loaded = Policy(
        mode=with_mode.document.mode if with_mode else "allowlist",
        mode_origin=with_mode.source.origin("mode") if with_mode else None,
        allow=tuple(rule for part in parts for rule in _rules(part, part.document.allow, "allow")),
        deny=tuple(rule for part in parts for rule in _rules(part, part.document.deny, "deny")),
        secrets=_secrets(own, list(used.values())),
        upstream=_upstream(top, authorities),
        registries=tuple(registry for part in parts for registry in _registries(part)),
        sandbox=_options(top),
        flags=None if isinstance(policy, Mapping) else replace(flags, use=uses),
        tests=tuple(test for part in parts for test in _tests(part)),
        path=path and path.absolute(),
        inputs=(*(each for part in parts for each in part.inputs), *authority_inputs),
    )
    check_bindings(loaded)
    return loaded


def sandbox_section(
    policy: str | Path | Mapping[str, object] | None, content: bytes | None
) -> dict[str, Setting]:
    """Only the options, which can be read before the rest of the policy is complete."""
    return _options(_top(policy, content))


def _top(policy: str | Path | Mapping[str, object] | None, content: bytes | None) -> _Part:
    return (
        _read(Path(policy), str(policy), content)
        if isinstance(policy, str | Path)
        else _given(policy, "policy")
    )


def _options(top: _Part) -> dict[str, Setting]:
    if top.document.sandbox.backend == "unsafe-local":
        problem = "a policy cannot turn the sandbox off: pass --backend unsafe-local yourself"
        raise top.source.error(("sandbox", "backend"), problem)
    options = top.document.sandbox.model_dump(exclude_unset=True, by_alias=True)
    return {name: Setting(value, top.source.origin("sandbox", name)) for name, value in options.items()}


def _read(path: Path, name: str, content: bytes | None = None) -> _Part:
    content, folder = yamlfile.read_file(path, name) if content is None else content, path.absolute().parent
    data, source = yamlfile.parse(content, name)
    inputs = () if folder == PRESETS else (Input.of(path, content),)
    return _Part(yamlfile.validate(PolicyDocument, data, source, folder), source, folder, inputs)


def _given(data: object, name: str) -> _Part:
    source = yamlfile.Source(name)
    return _Part(yamlfile.validate(PolicyDocument, data, source), source, Path.cwd())


def _flag_parts(flags: Flags) -> list[_Part]:
    bindings: dict[str, list[str]] = {}
    for flag in flags.secrets:
        name, _, hosts = flag.partition("=")
        if not hosts.strip(", "):
            raise PolicyError(
                "--secret needs the hosts that may see it, as in --secret GITHUB_TOKEN=github.com"
            )
        bindings.setdefault(name.strip(), []).extend(_split(hosts))
    for name, targets in bindings.items():
        # A key typed in place of its host would be printed and logged as one.
        value = os.environ.get(name, "").strip()
        if value and any(value in target for target in targets):
            raise PolicyError(f"--secret {name}= takes the hosts that may see the secret, not its value")
    parts = [
        _given({"use": flags.use}, "--use"),
        _given({"allow": [host for flag in flags.allow for host in _split(flag)]}, "--allow"),
        _given({"secrets": {name: {"to": hosts} for name, hosts in bindings.items()}}, "--secret"),
    ]
    return [*parts, _given({"mode": flags.mode}, "--mode")] if flags.mode is not None else parts


def _split(hosts: str) -> list[str]:
    return [host for host in hosts.split(",") if host.strip()]


def _follow_uses(part: _Part, chain: list[Path], used: dict[Path, _Part]) -> None:
    for index, entry in enumerate(part.document.use):
        try:
            path, name = _locate(part, entry)
            real = Path(os.path.realpath(path))
            if real in chain:
                raise PolicyError(f"`use` goes in a circle: {' -> '.join(p.name for p in [*chain, real])}")
            if real in used:
                continue
            if len(used) >= MAX_FILES:
                raise PolicyError(f"a policy may use at most {MAX_FILES} files")
            used[real] = _read(path, name)
        except PolicyError as error:
            raise part.source.error(("use", index), str(error)) from None
        _check_used(used[real])
        _follow_uses(used[real], [*chain, real], used)


def _locate(part: _Part, entry: str) -> tuple[Path, str]:
    if names_a_file(entry):
        name = os.path.normpath(Path(part.source.name).parent / entry) if entry[0] != "~" else entry
        return part.resolve(entry), name
    if entry.lower() not in preset_names():
        raise PolicyError(
            f"there is no preset {entry!r}. The presets are {', '.join(preset_names())}; "
            f"a file is written as ./{entry}"
        )
    return PRESETS / f"{entry.lower()}.yaml", f"preset {entry.lower()}"


def _check_used(part: _Part) -> None:
    for key in sorted(part.document.model_fields_set & {"mode", "upstream", "sandbox"}):
        raise part.source.error((key,), f"only the top policy file may set `{key}`: move it there")
    for name, secret in part.document.secrets.items():
        if secret.source and not secret.source.env:
            problem = (
                f"a file under `use` may read {name} only from a variable: move its `from` to the top file"
            )
            raise part.source.error(("secrets", name, "from"), problem)


def _rules(part: _Part, sections: Sequence[AllowSection | DenySection], *location: str) -> list[Rule]:
    rules = []
    for index, section in enumerate(sections):
        rule = Rule(
            HostPattern.parse(section.host),
            part.source.origin(*location, index),
            frozenset(section.methods) or None,
            tuple(map(PathPattern.parse, section.paths)) or None,
        )
        if isinstance(section, DenySection):
            every_port = HostPattern.parse(section.host, default_ports=None)
            rules.append(replace(rule, host=every_port, status=section.status, quiet=section.quiet))
        else:
            if section.protocol != "http" and location[0] == "secrets":
                problem = f"a secret cannot be bound to `protocol: {section.protocol}`, which the gateway does not read"
                raise part.source.error((*location, index), problem)
            host = (
                HostPattern.parse(section.host, frozenset({443})) if section.protocol == "tls" else rule.host
            )
            limit = Limit(section.limit.per_minute, section.limit.total) if section.limit else None
            follow = frozenset(section.follow)
            rules.append(
                replace(
                    rule,
                    host=host,
                    private=section.private,
                    follow=follow,
                    protocol=section.protocol,
                    limit=limit,
                )
            )
    return rules


def _as_written(part: _Part, section: Section) -> dict[str, Any]:
    """With whole paths, so that it can stand in another file."""
    data = section.model_dump(mode="json", exclude_unset=True, by_alias=True, exclude={"to"})
    for holder in (data, data.get("from") or {}):
        holder |= {key: str(part.resolve(holder[key])) for key in ("ca", "file", "dotenv") if holder.get(key)}
    return data


def _tests(part: _Part) -> list[Expectation]:
    return [
        Expectation(
            test.request,
            test.expect,
            None if test.secrets is None else frozenset(test.secrets),
            test.phase,
            part.source.origin("tests", index),
        )
        for index, test in enumerate(part.document.tests)
    ]


def _registries(part: _Part) -> list[Registry]:
    return [
        Registry(
            section.client,
            part.source.origin("registries", index),
            frozenset(section.methods),
            tuple(section.paths),
            frozenset(section.follow),
        )
        for index, section in enumerate(part.document.registries)
    ]


def _secrets(own: list[_Part], used: list[_Part]) -> dict[str, Secret]:
    secrets: dict[str, Secret] = {}
    for part in [*used, *own]:
        for name, section in part.document.secrets.items():
            earlier = secrets.get(name)
            if earlier and part is own[0] and section.model_fields_set == {"source"}:
                secrets[name] = replace(
                    earlier,
                    source=_source(part, name, section.source),
                    as_written={**earlier.as_written, **_as_written(part, section)},
                )
            elif earlier:
                problem = f"{name} is already defined at {earlier.origin}: remove one of the two"
                raise part.source.error(("secrets", name), problem)
            else:
                secrets[name] = _secret(part, name, section)
                if section.capture:
                    secrets[f"{name}.tokens"] = _issued(part, secrets[name], section.capture)
    if len(signers := [secret for secret in secrets.values() if "AWS_ACCESS_KEY_ID" in secret.variables]) > 1:
        raise PolicyError(f"{signers[1].origin}: {signers[0].name} already sets the AWS variables: keep one")
    return secrets


def _issued(part: _Part, parent: Secret, section: CaptureSection) -> Secret:
    has_places = "places" in section.model_fields_set
    return replace(
        parent,
        name=f"{parent.name}.tokens",
        source=IssuedSource(parent.name, frozenset(section.fields), not has_places),
        to=tuple(_rules(part, section.to, "secrets", parent.name, "capture", "to")),
        places=frozenset(section.places) if has_places else parent.places | {"header"},
        prefix=None,
        scrub=True,
    )


def _secret(part: _Part, name: str, section: SecretSection) -> Secret:
    if not section.to:
        problem = f"{name} has no `to`: name the hosts that may see it, as in `to: [api.example.com]`"
        raise part.source.error(("secrets", name), problem)
    return Secret(
        name,
        _source(part, name, section.source),
        tuple(_rules(part, section.to, "secrets", name, "to")),
        part.source.origin("secrets", name),
        headers=CREDENTIAL_HEADERS.union(section.headers),
        places=frozenset(section.places),
        signs=section.type == "aws-sigv4",
        prefix=section.prefix,
        exclusive=section.exclusive,
        scrub=section.scrub,
        as_written=_as_written(part, section),
        phases=frozenset(section.phases) or None,
    )


def _source(part: _Part, name: str, section: SourceSection | None) -> Source:
    if section is None:
        return EnvSource(name)
    if section.file:
        return FileSource(part.resolve(section.file))
    if section.dotenv:
        return DotenvSource(part.resolve(section.dotenv), section.key or name)
    if section.command:
        return CommandSource(tuple(section.command), part.folder, section.ttl)
    return EnvSource(section.env or name)


def _upstream(top: _Part, authorities: str | None) -> Upstream:
    section = top.document.upstream
    exceptions = None if section.no_proxy is None else tuple(section.no_proxy)
    return Upstream(_routes(top), authorities, section.proxy, exceptions, _as_written(top, section))


def _routes(top: _Part) -> tuple[Route, ...]:
    routes = []
    for pattern, target in top.document.upstream.connect_to.items():
        try:
            host, port = parse_authority(target)
            if (address := as_address(host)) is None:
                raise ValueError(f"{host} is a name, and connect_to looks nothing up: write an IP address")
            if scope_of(address) is Scope.FORBIDDEN:
                raise ValueError(f"{host} is a link-local or cloud metadata address, which never opens")
        except ValueError as error:
            raise top.source.error(("upstream", "connect_to", pattern), str(error)) from None
        routes.append(Route(HostPattern.parse(pattern, default_ports=None), address, port))
    return tuple(sorted(routes, key=lambda r: (r.host.below, -len(r.host.name or ""), r.host.ports is None)))


def _authorities(top: _Part) -> tuple[str | None, list[Input]]:
    name = top.document.upstream.ca
    if not name:
        return None, []
    try:
        content = yamlfile.read_file(top.resolve(name), name)
        certificates = x509.load_pem_x509_certificates(content)
    except PolicyError as error:
        raise top.source.error(("upstream", "ca"), str(error)) from None
    except ValueError:
        problem = f"{name} holds no PEM certificate: convert it with `openssl x509 -inform der`"
        raise top.source.error(("upstream", "ca"), problem) from None
    # Written out again, so that a private key in the same file goes no further.
    pem = b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates).decode()
    return pem, [Input.of(top.resolve(name), content)]
