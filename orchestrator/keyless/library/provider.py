"""The provider contract, and the provider of real sandboxes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, Unpack

from keyless.host.progress import Progress
from keyless.library import portal
from keyless.library.handles import SandboxHandle
from keyless.library.hosting import Hosted
from keyless.library.named import owner
from keyless.library.named.records import Place
from keyless.library.named.remote import RemoteSandbox
from keyless.library.options import Options, PolicyLike, make_plan
from keyless.library.sandboxes import Sandbox
from keyless_policies.errors import KeylessError


class Provider(Protocol):
    """Sandboxes by id, each with a /workspace that outlasts it. Any text is an id."""

    def acquire(self, id: str, policy: PolicyLike = None) -> SandboxHandle:
        """The running sandbox with this id, started if need be.

        Raises SandboxConflict if it is running with another policy.
        """

    def release(self, id: str) -> None:
        """Stop it, and keep its workspace. Its handles then raise SandboxLost."""

    def destroy(self, id: str) -> None:
        """Stop it, and delete its workspace."""

    def preflight(self) -> list[str]:
        """What would keep a sandbox from starting, each with its fix. Empty if all is well."""


class ContainerProvider:
    """A sandbox lasts as long as the process that started it. Other processes share it through that one."""

    def __init__(self, **options: Unpack[Options]) -> None:
        self._options: Mapping[str, Any] = options
        self._settings = make_plan(None, options).settings
        self._progress = Progress(quiet=options.get("quiet", False))

    def acquire(self, id: str, policy: PolicyLike = None) -> SandboxHandle:
        plan = replace(make_plan(policy, self._options), name=id)
        return SandboxHandle(
            portal.call(Hosted[RemoteSandbox](partial(owner.acquire, plan, self._progress)).start)
        )

    def release(self, id: str) -> None:
        portal.call(partial(owner.release, Place.of(self._settings, id), self._settings, self._progress))

    def destroy(self, id: str, *, force: bool = False) -> None:
        """If its `copy_out` fails, the workspace stays. With `force`, that is not tried."""
        place = Place.of(self._settings, id)
        portal.call(partial(owner.destroy, place, self._settings, self._progress, force=force))

    def preflight(self) -> list[str]:
        """It starts a real sandbox, building any image that is missing."""
        kept = {
            name: value
            for name, value in self._options.items()
            if name not in ("audit", "copy", "copy_out", "setup")
        }
        try:
            with Sandbox(None, **kept) as sandbox:
                sandbox.exec("exit 0")
        except KeylessError as error:
            return [str(error)]
        return []
