"""What a backend is told of a service's container."""

from collections.abc import Sequence
from dataclasses import replace

from keyless.backends import names
from keyless.backends.seam import Image, Launch, Storage
from keyless.spec.furniture import ROOT, Furniture
from keyless.spec.service import Service
from keyless.spec.settings import Configuration

# What an image's entry point needs to set its files up, and to become its own user.
_CAPABILITIES = ("KILL", "SETPCAP", "NET_BIND_SERVICE", "FSETID")


def launch_of(service: Service, image: Image, furniture: Furniture, sandbox: Launch) -> Launch:
    """It has the sandbox's limits, or lower ones of its own."""
    plan, settings = sandbox.plan, sandbox.plan.settings
    own = {
        "root": True,
        "cap": [*_CAPABILITIES, *service.capabilities],
        "memory": min(filter(None, (settings.memory, service.memory)), default=0),
        "cpus": min(filter(None, (settings.cpus, service.cpus)), default=0),
    }
    configuration = Configuration(settings.model_copy(update=own), plan.configuration.origins)
    lasting = plan.volume.name if plan.volume and plan.name is not None else None
    named = volumes_of(service, image.volumes)
    storage = Storage(
        volumes={target: f"{lasting}-v-{name}" for target, name in named.items() if lasting},
        passing={} if lasting else named,
        tmpfs=service.tmpfs,
    )
    files = {**furniture.system_files, **service.files}
    return replace(
        sandbox,
        plan=replace(plan, configuration=configuration, as_image=False, volume=None),
        image=image,
        furniture=replace(furniture, user=ROOT, system_files=files),
        storage=storage,
        user=service.user or image.user or "0",
    )


def volumes_of(service: Service, of_its_image: Sequence[str] = ()) -> dict[str, str]:
    """Their names, by where each is mounted."""
    targets = (each for each in (*of_its_image, *service.volumes) if each not in service.tmpfs)
    return {each: service.volumes.get(each) or f"{service.name}.{names.digest(each)}" for each in targets}
