"""The services that a plan asks for. Whatever cannot be started is refused here, before anything is."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from pydantic import ValidationError

from keyless.services.compose import Entry, Project
from keyless.services.files import ProjectFiles
from keyless.services.sections import Granted, Healthcheck, ServiceSection
from keyless.spec.errors import UsageError
from keyless.spec.plan import Plan
from keyless.spec.recipe import Recipe
from keyless.spec.service import Check, Service
from keyless.spec.templates import fill
from keyless_policies import yamlfile
from keyless_policies.hosts import as_address, canonical_host

MOST_SERVICES = 20

_CLOCK = ("/etc/localtime", "/etc/timezone")  # often mounted, and a service does as well in UTC
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,62}", re.ASCII)


async def services_of(plan: Plan, files: ProjectFiles, placeholders: Mapping[str, str]) -> list[Service]:
    """Each after those that it needs."""
    settings, origins = plan.settings, plan.configuration.origins
    main = plan.main
    task_env = {name: fill(text, placeholders) for name, text in main.env.items()} if main else {}
    own_env = {name: fill(text, placeholders) for name, text in settings.env.items()}
    project = Project(files, {**task_env, **(main.variables if main else {}), **own_env, **placeholders})
    if settings.compose:
        await project.add_file(settings.compose)
    for name, given in main.services.items() if main else ():
        project.underlay(name, given, main.folder if main else Path())
    written = project.tables["services"]
    main_name = main and (main.name or _default_of(written))
    picked = [name for name in settings.service if "=" not in name]
    wanted = picked or [name for name, entry in written.items() if not _has_profiles(entry)]
    for name, data in settings.services.items():
        project.add_service(name, data, origins["services"])
        wanted.append(name)
    for name, _, rest in (flag.partition("=") for flag in settings.service if "=" in flag):
        image, *variables = re.split(r",(?=\w+=)", rest)
        project.add_service(
            name := name.strip(), {"image": image, "environment": variables}, origins["service"]
        )
        wanted.append(name)
    found, wanted = dict[str, Service](), [*wanted, main_name] if main_name else wanted
    for name in wanted:
        if name not in written:
            raise UsageError(
                f"there is no service {name}: write it as NAME=IMAGE, or name one of: {', '.join(written)}"
            )
        if name not in found:
            found[name] = await _service(name, project, placeholders, may_be_left_out=not (picked or main))
            if name == main_name:
                found[name] = replace(found[name], is_main=True, env={**found[name].env, **task_env})
            wanted += found[name].needs
        if len(found) > MOST_SERVICES:
            raise UsageError(
                f"a sandbox may have at most {MOST_SERVICES} services: pick some with --service NAME"
            )
    _check_copies(found, project)
    try:
        return [
            found[name]
            for name in TopologicalSorter({name: each.needs for name, each in found.items()}).static_order()
        ]
    except CycleError as error:
        raise UsageError(f"`depends_on` goes in a circle: {' -> '.join(error.args[1])}") from None


def _default_of(written: Mapping[str, Entry]) -> str:
    marked = (
        name
        for name, each in written.items()
        if isinstance(each.data, dict) and str(each.data.get("x-default")).lower() == "true"
    )
    if name := next(marked, "default" * ("default" in written)):
        return name
    raise UsageError("no service is the default one: name it `default`, or give it `x-default: true`")


def _check_copies(found: Mapping[str, Service], project: Project) -> None:
    """Each service gets a copy, so none would see what another wrote."""
    for name, source in project.written_mounts:
        for other in found.values():
            if other.name != name and any(
                source.is_relative_to(each) or each.is_relative_to(source) for each in other.copies.values()
            ):
                raise UsageError(
                    f"{name} and {other.name} share the host's {source.name}, and one writes there: use a named volume"
                )


def _has_profiles(entry: Entry) -> bool:
    return isinstance(entry.data, dict) and bool(entry.data.get("profiles"))


async def _service(
    name: str, project: Project, placeholders: Mapping[str, str], *, may_be_left_out: bool
) -> Service:
    entry = project.tables["services"][name]
    hint = "\nTo start only some of the services, pass --service NAME for each" * bool(
        entry.source.text and may_be_left_out
    )
    try:
        if not _NAME.fullmatch(name):
            raise ValueError("a service's name has only letters, digits, dots, hyphens and underscores")
        data = project.resolved(entry)
        if project.files.plan.main:  # an evaluation has no network unless its policy gives one
            data = {
                key: each
                for key, each in data.items()
                if (key, each) not in (("network_mode", "none"), ("runtime", "runc"))
            }
        section = ServiceSection.model_validate(data)
        return await _built(name, section, entry, project, placeholders)
    except ValidationError as error:
        first = error.errors()[0]
        raise entry.error(
            yamlfile.explain(ServiceSection, first) + hint, *map(str, first["loc"][:1])
        ) from None
    except (ValueError, OSError) as error:
        raise entry.error(f"{error}{hint}", *re.findall(r"^`(\w+)`", str(error))) from None


async def _built(
    name: str, section: ServiceSection, entry: Entry, project: Project, placeholders: Mapping[str, str]
) -> Service:
    folder = entry.folder
    find, env, files, copies, volumes = partial(project.files.find, entry.top), dict[str, str](), {}, {}, {}
    for each in section.env_file:
        if each.required or (folder / each.path).exists():
            env |= await project.read_env(find(folder, each.path))
    env |= _with_values(section.environment, project.variables)
    for secret in section.secrets:
        if secret.source in placeholders and secret.source not in project.tables["secrets"]:
            env[secret.target or secret.source] = placeholders[secret.source]
        else:
            files[str(Path("/run/secrets", secret.target or secret.source))] = await _content(
                "secrets", secret, project
            )
    for config in section.configs:
        files[str(Path("/", config.target or config.source))] = await _content("configs", config, project)
    for volume in {each.target: each for each in section.volumes if each.source not in _CLOCK}.values():
        if (
            volume.type == "bind" and not volume.read_only and project.files.plan.main
        ):  # nothing of it is to last
            project.written_mounts.append((name, find(folder, volume.source)))
        elif volume.type == "bind" and not volume.read_only:
            raise ValueError(
                f"`volumes`: the host mount {volume.source} is refused, as the service could write there. "
                "Add :ro to give it a copy, or use a named volume"
            )
        if volume.type == "bind":
            copies[volume.target] = find(folder, volume.source)
        elif volume.type == "volume":
            volumes[volume.target] = _volume_name(volume.source, project)
    written = project.tables["services"]
    needs = {link.partition(":")[0]: "service_started" for link in section.links}
    needs |= {
        other: need.condition
        for other, need in section.depends_on.items()
        if need.required or other in written
    }
    aliases = [name, section.hostname, section.container_name, *_aliases_of(name, section, project)]
    return Service(
        name,
        _recipe(section, entry, project),
        [host for host in map(canonical_host, filter(None, aliases)) if not as_address(host)],
        section.entrypoint,
        section.command,
        env,
        section.user,
        section.working_dir,
        _check(section.healthcheck),
        frozenset(port for ports in (*section.ports, *section.expose) for port in ports),
        needs,
        section.restart,
        section.cap_add,
        section.mem_limit,
        section.cpus,
        volumes,
        [*section.tmpfs, *(each.target for each in section.volumes if each.type == "tmpfs")],
        copies,
        files,
    )


def _with_values(wanted: Mapping[str, str | None], variables: Mapping[str, str]) -> dict[str, str]:
    """A name alone takes the value of that variable."""
    return {
        name: variables[name] if text is None else text
        for name, text in wanted.items()
        if text is not None or name in variables
    }


def _aliases_of(name: str, section: ServiceSection, project: Project) -> list[str]:
    others = (
        entry.data.get("links")
        for entry in project.tables["services"].values()
        if isinstance(entry.data, dict)
    )
    links = (str(link).partition(":") for each in others if isinstance(each, list) for link in each)
    own = [alias for network in section.networks.values() for alias in network.aliases]
    return own + [alias for target, _, alias in links if target == name]


def _recipe(section: ServiceSection, entry: Entry, project: Project) -> Recipe:
    if not (build := section.build):
        if not section.image:
            raise ValueError("give it an `image` or a `build`")
        return Recipe(section.image, is_a_strangers=True)
    context, arguments = (
        project.files.find(entry.top, entry.folder, build.context),
        _with_values(build.args, project.variables),
    )
    return Recipe(
        project.files.find(entry.top, context, build.dockerfile),
        context=context,
        arguments=arguments,
        target=build.target,
    )


def _check(section: Healthcheck) -> Check:
    test = (
        ["NONE"]
        if section.disable
        else ["CMD-SHELL", section.test]
        if isinstance(section.test, str)
        else section.test
    )
    patience = section.start_period + (section.retries or 3) * (section.interval or 30)
    return Check.of(test, section.timeout, patience)


def _volume_name(name: str, project: Project) -> str:
    entry = project.tables["volumes"].get(name)
    data = project.resolved(entry) if entry else {}
    for key in ("external", "driver_opts", "driver"):
        if str(data.get(key) or "local").lower() not in ("local", "false"):
            raise ValueError(
                f"the volume {name} has `{key}`, which could reach the host's files: leave that out"
            )
    if name and not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is neither a volume's name nor a path that starts with ./")
    return name


async def _content(table: str, granted: Granted, project: Project) -> bytes:
    entry = project.tables[table].get(granted.source)
    data = project.resolved(entry) if entry else {}
    if entry and "file" in data:
        path = project.files.find(entry.top, entry.folder, str(data["file"]))
        return await project.files.shown(path, holds_secrets=table == "secrets")
    if (text := data.get("content", project.variables.get(str(data.get("environment"))))) is None:
        raise ValueError(
            f"`{table}`: {granted.source} has no value. Give it one with --secret, --env or `file`"
        )
    return str(text).encode()
