"""Turns the sections of policy files into the values of the model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from keyless_policies import yamlfile
from keyless_policies.addresses import Scope, scope_of
from keyless_policies.conditions import LIMITS, MUTATIONS
from keyless_policies.errors import PolicyError
from keyless_policies.hosts import HostPattern, as_address, parse_authority
from keyless_policies.model import (
    CREDENTIAL_HEADERS,
    Budget,
    CommandSource,
    DotenvSource,
    EnvSource,
    Expectation,
    FileSource,
    Findings,
    Input,
    IssuedSource,
    Limit,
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
from keyless_policies.values import Section


@dataclass(frozen=True)
class Part:
    document: PolicyDocument
    source: yamlfile.Source
    folder: Path
    inputs: tuple[Input, ...] = ()

    @property
    def is_preset(self) -> bool:
        return self.source.name.startswith("preset ")

    def resolve(self, path: str) -> Path:
        return self.folder / os.path.expanduser(path)  # noqa: PTH111 - Path's raises for an unknown user


def options_of(top: Part) -> dict[str, Setting]:
    if top.document.sandbox.backend == "unsafe-local":
        problem = "a policy cannot turn the sandbox off: pass --backend unsafe-local yourself"
        raise top.source.error(("sandbox", "backend"), problem)
    options = top.document.sandbox.model_dump(exclude_unset=True, by_alias=True)
    return {name: Setting(value, top.source.origin("sandbox", name)) for name, value in options.items()}


def rules_of(part: Part, sections: Sequence[AllowSection | DenySection], *location: str) -> list[Rule]:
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
            conditions = _conditions(part, section, *location, index)
            rules.append(
                replace(
                    rule, host=every_port, status=section.status, quiet=section.quiet, conditions=conditions
                )
            )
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
                    conditions=_conditions(part, section, *location, index),
                    api=section.api,
                    withhold=frozenset(section.withhold),
                )
            )
    return rules


def _conditions(part: Part, section: AllowSection | DenySection, *location: str | int) -> Findings:
    """An empty list allows none, and would deny nothing."""
    given = [key for key in ("lfs", "graphql", MUTATIONS, *LIMITS) if key in section.model_fields_set]
    for key in (key for key in given if not getattr(section, key) and location[0] in ("deny", "ask")):
        raise part.source.error(
            (*location, key), f"`{key}` is empty, so it matches nothing: list one, or leave it out"
        )
    return tuple((key, frozenset(getattr(section, key))) for key in given)


def _as_written(part: Part, section: Section) -> dict[str, Any]:
    """With whole paths, so that it can stand in another file."""
    data = section.model_dump(mode="json", exclude_unset=True, by_alias=True, exclude={"to", "also_to"})
    for holder in (data, data.get("from") or {}):
        holder |= {key: str(part.resolve(holder[key])) for key in ("ca", "file", "dotenv") if holder.get(key)}
    return data


def tests_of(part: Part) -> list[Expectation]:
    return [
        Expectation(
            test.request,
            test.expect,
            None if test.secrets is None else frozenset(test.secrets),
            test.phase,
            part.source.origin("tests", index),
            test.model_dump(include={"push", "tool", "model", "fetch"}),
        )
        for index, test in enumerate(part.document.tests)
    ]


def registries_of(part: Part) -> list[Registry]:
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


def secrets_of(own: list[Part], used: list[Part]) -> dict[str, Secret]:
    """In the top file, a section with no `to` amends the secret that another part defines."""
    top, secrets = own[0], dict[str, Secret]()
    for part in [*used, *own]:
        for name, section in part.document.secrets.items():
            if part is top and not section.to:
                continue
            if (earlier := secrets.get(name)) and part.is_preset and earlier.origin.startswith("preset "):
                more = rules_of(part, section.to, "secrets", name, "to")  # as for a second repository
                secrets[name] = replace(earlier, to=(*earlier.to, *more))
                continue
            if earlier:
                fix = "write `also_to` for `to`" if part is top else "remove one of the two"
                raise part.source.error(
                    ("secrets", name), f"{name} is already defined at {earlier.origin}: {fix}"
                )
            secrets[name] = _secret(part, top, name, section)
            if section.capture:
                secrets[f"{name}.tokens"] = _issued(part, secrets[name], section.capture, part is top)
    for name in top.document.secrets:
        if name not in secrets:
            raise _unbound(top, name)
    if len(signers := [secret for secret in secrets.values() if "AWS_ACCESS_KEY_ID" in secret.variables]) > 1:
        raise PolicyError(f"{signers[1].origin}: {signers[0].name} already sets the AWS variables: keep one")
    return secrets


def _issued(part: Part, parent: Secret, section: CaptureSection, is_tops: bool) -> Secret:
    has_places, where = "places" in section.model_fields_set, ("secrets", parent.name, "capture")
    issuers = tuple(rules_of(part, section.issuers, *where, "from")) or None
    return replace(
        parent,
        name=f"{parent.name}.tokens",
        source=IssuedSource(parent.name, frozenset(section.fields), not has_places, issuers),
        to=tuple(rules_of(part, section.to, *where, "to")),
        places=frozenset(section.places) if has_places else parent.places | {"header"},
        prefix=None,
        scrub=True,
        to_key=".".join([*where, "to"]) if is_tops else None,
    )


def _unbound(part: Part, name: str) -> PolicyError:
    problem = f"{name} has no `to`: name the hosts that may see it, as in `to: [api.example.com]`"
    return part.source.error(("secrets", name), problem)


def _secret(part: Part, top: Part, name: str, section: SecretSection) -> Secret:
    if not section.to:
        raise _unbound(part, name)
    if section.also_to:
        problem = "`also_to` is for the top file, to add to a secret that is defined elsewhere: put these under `to`"
        raise part.source.error(("secrets", name, "also_to"), problem)
    to, source = rules_of(part, section.to, "secrets", name, "to"), _source(part, name, section.source)
    as_written = _as_written(part, section)
    if part is not top and (amendment := top.document.secrets.get(name)) and not amendment.to:
        for key in sorted(amendment.model_fields_set & {"type", "capture"}):
            problem = f"`{key}` belongs where {name} is defined, at {part.source.origin('secrets', name)}"
            raise top.source.error(("secrets", name, key), problem)
        to += rules_of(top, amendment.also_to, "secrets", name, "also_to")
        source = _source(top, name, amendment.source) if amendment.source else source
        section = section.model_copy(
            update={key: getattr(amendment, key) for key in amendment.model_fields_set}
        )
        as_written |= _as_written(top, amendment)
    return Secret(
        name,
        source,
        tuple(to),
        part.source.origin("secrets", name),
        headers=CREDENTIAL_HEADERS.union(section.headers),
        places=frozenset(section.places),
        signs=section.type == "aws-sigv4",
        prefix=section.prefix,
        exclusive=section.exclusive,
        scrub=section.scrub,
        as_written=as_written,
        phases=frozenset(section.phases) or None,
        beside=frozenset(section.beside),
        models=frozenset(section.models) or None,
        budget=Budget(section.budget.usd, section.budget.tokens) if section.budget else None,
        to_key=f"secrets.{name}.{'to' if part is top else 'also_to'}",
    )


def _source(part: Part, name: str, section: SourceSection | None) -> Source:
    if section is None:
        return EnvSource(name)
    if section.file:
        return FileSource(part.resolve(section.file))
    if section.dotenv:
        return DotenvSource(part.resolve(section.dotenv), section.key or name)
    if section.command:
        return CommandSource(tuple(section.command), part.folder, section.ttl)
    return EnvSource(section.env or name)


def upstream_of(top: Part, authorities: str | None) -> Upstream:
    section = top.document.upstream
    exceptions = None if section.no_proxy is None else tuple(section.no_proxy)
    return Upstream(_routes(top), authorities, section.proxy, exceptions, _as_written(top, section))


def _routes(top: Part) -> tuple[Route, ...]:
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


def authorities_of(top: Part) -> tuple[str | None, list[Input]]:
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
