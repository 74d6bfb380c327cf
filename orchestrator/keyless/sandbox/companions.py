"""A sandbox's services, through each step of its opening."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from keyless.backends.seam import Image, Launch, Storage
from keyless.guest.container import Container
from keyless.host import runs
from keyless.host.background import Background
from keyless.host.progress import Progress
from keyless.sandbox import furnishing, programs
from keyless.sandbox.images import Images
from keyless.services.files import ProjectFiles
from keyless.services.launching import launch_of, volumes_of
from keyless.services.running import Running, check_ports, start_all
from keyless.spec.furniture import HOSTNAME, ROOT, Furniture
from keyless.spec.plan import Plan
from keyless.spec.service import Service
from keyless.workspaces.masks import Masker
from keyless.workspaces.private import refuse_real_values
from keyless_certs import trust
from keyless_gateway import SessionHandle


@dataclass
class Companions:
    services: list[Service]
    _files: ProjectFiles
    _progress: Progress
    main: Service | None = None  # the sandbox itself
    _images: dict[str, Image] = field(default_factory=dict)

    @classmethod
    async def read(cls, plan: Plan, session: SessionHandle, masker: Masker, progress: Progress) -> Self:
        settings, files = plan.settings, ProjectFiles(plan, session.redactor, masker, progress.warn, [])
        if not (settings.service or settings.services or settings.compose or plan.main):
            return cls([], files, progress)
        from keyless.services.reading import services_of  # only now, as its models take time to import

        services = await services_of(plan, files, session.variables)
        session.keep_inside(alias for service in services for alias in service.aliases)
        main = next((each for each in services if each.is_main), None)
        return cls([each for each in services if each is not main], files, progress, main)

    def as_main(self, plan: Plan) -> Plan:
        """The plan, with what the sandbox's own service says of it."""
        if not (main := self.main):
            return plan
        settings, origins = plan.settings, plan.configuration.origins
        refuse_real_values(
            self._files.redactor,
            [*(main.command or ()), *(main.entrypoint or ())],
            main.env,
            f"{main.name}'s",
        )
        changes = {
            **{
                name: limit
                for name in ("memory", "cpus")
                if (limit := getattr(main, name)) and name not in origins
            },
            "env": {**main.env, **settings.env},
            "cap": [*dict.fromkeys([*settings.cap, *main.capabilities])] if plan.as_image else [],
        }
        configuration = replace(plan.configuration, settings=settings.model_copy(update=changes))
        return replace(
            plan,
            configuration=configuration,
            recipe=plan.recipe or main.recipe,
            workdir=plan.workdir or main.workdir,
        )

    def with_mains_volumes(self, storage: Storage) -> Storage:
        """A harness keeps its own folders under /logs."""
        if not self.main:
            return storage
        volumes = {
            target: name
            for target, name in volumes_of(self.main).items()
            if not f"{target}/".startswith("/logs/")
        }
        return replace(storage, passing=volumes, tmpfs=self.main.tmpfs)

    async def find_images(self, images: Images) -> None:
        for service in self.services:
            self._images[service.name] = image = await images.of_service(
                service, self._files.stays_out_of_builds
            )
            words = [*(service.command or ()), *(service.entrypoint or ())]
            refuse_real_values(self._files.redactor, words, {**image.env, **service.env}, f"{service.name}'s")

    def about(self) -> dict[str, object]:
        return {"services": {name: image.name for name, image in self._images.items()}}

    async def launches(
        self, sandbox: Launch, images: Images, trusted: Mapping[str, bytes]
    ) -> dict[str, Launch]:
        """A service trusts the gateway, and has none of the files that hold placeholders."""
        found, env = dict[str, Launch](), {"HOSTNAME": HOSTNAME, **furnishing.NETWORK_VARIABLES}
        for service in self.services:
            image = self._images[service.name]
            files = {**trusted, programs.DEFAULTS: programs.defaults(trust.VARIABLES)}
            files |= (await images.programs_in(image)).files(trusted)
            found[service.name] = launch = launch_of(service, image, Furniture(ROOT, env, [], files), sandbox)
            for volume in launch.storage.volumes.values():
                if not await images.backend.has_volume(volume):
                    await images.backend.create_volume(volume)
        check_ports(self.services, found, sandbox.plan.settings.host_port)
        return found

    async def start(
        self, sandbox: Launch, container: Container, background: Background
    ) -> dict[str, Running]:
        running = {
            each.name: Running(
                each,
                sandbox.services[each.name],
                container.services[each.name],
                runs.service_output(sandbox.plan.settings, sandbox.run_id, each.name),
            )
            for each in self.services
        }
        if main := self.main:
            user = (main.user or sandbox.image.user) if sandbox.plan.as_image else ""
            log = runs.service_output(sandbox.plan.settings, sandbox.run_id, main.name)
            running[main.name] = Running(
                main, sandbox, container, log, None if user in ("", "0", "root") else user
            )
            for path, content in main.files.items():
                await (await container.guest_of("0")).write(path, content)
        if running:
            await start_all(running, self._files, background, self._progress)
        return running
