"""Reads a plan's services with no secret and no engine, to find what a start would refuse."""

from pathlib import Path

from keyless import backends
from keyless.images.dockerfiles import stages
from keyless.services.files import ProjectFiles
from keyless.services.reading import services_of
from keyless.services.running import check_ports
from keyless.spec.errors import UsageError
from keyless.spec.plan import Plan
from keyless.spec.service import Service
from keyless.workspaces.masks import Masker
from keyless_gateway import Redactor


async def checked_services(plan: Plan) -> list[Service]:
    variables = {name: "placeholder" for each in plan.policy.secrets.values() for name in each.variables}
    services = await services_of(
        plan, ProjectFiles(plan, Redactor(), Masker(()), lambda line: None, []), variables
    )
    check_ports([each for each in services if not each.is_main], {}, plan.settings.host_port)
    if plan.settings.backend == backends.LOCAL and len(services) > 1:
        raise UsageError("its services need an engine, and unsafe-local has none")
    for each in services:
        if isinstance(each.recipe.base, Path) and plan.settings.backend != backends.LOCAL:
            stages.read(each.recipe)
    return services
