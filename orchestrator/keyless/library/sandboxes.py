"""Sandboxes that the caller starts and closes."""

from collections.abc import Callable
from pathlib import Path
from typing import Self, Unpack

from keyless.host.progress import Progress
from keyless.library import portal
from keyless.library.handles import AsyncSandboxHandle, SandboxHandle
from keyless.library.hosting import Hosted
from keyless.library.named.lasting import open_unnamed
from keyless.library.operations import Operations
from keyless.library.options import Options, PolicyLike, make_plan
from keyless.sandbox.live import LiveSandbox
from keyless.spec.errors import UsageError
from keyless.spec.plan import Plan


class _Owned:
    def __init__(self, policy: PolicyLike = None, **options: Unpack[Options]) -> None:
        """A policy is a file, or a mapping of the same shape. With none, nothing is allowed."""
        self._prepare(make_plan(policy, options), quiet=options.get("quiet", False))

    def _prepare(self, plan: Plan, *, quiet: bool) -> None:
        self._plan = plan
        self._progress = Progress(quiet=quiet)
        self._operations = Operations()
        self._hosted: Hosted[LiveSandbox] | None = None
        self.id = ""  # what `keyless log` knows the run by
        self.audit_log: Path | None = None

    async def _start(self) -> None:
        if self._hosted:
            raise UsageError("a sandbox starts only once: make a new one")
        self._hosted = Hosted(self._serve)
        self._operations.sandbox = sandbox = await self._hosted.start()
        self.id, self.audit_log = sandbox.run_id, sandbox.session.log.path

    async def _close(self) -> None:
        if self._hosted:
            await self._hosted.close()

    async def _serve(self, ready: Callable[[LiveSandbox], None]) -> None:
        async with open_unnamed(self._plan, self._progress) as sandbox:
            ready(sandbox)
            await sandbox.until_over()


class Sandbox(_Owned, SandboxHandle):
    """A fresh sandbox, removed when it is closed or this process ends."""

    def start(self) -> Self:
        portal.call(self._start)
        return self

    def close(self) -> None:
        portal.call(self._close)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSandbox(_Owned, AsyncSandboxHandle):
    """`Sandbox`, for trio or asyncio."""

    async def start(self) -> Self:
        try:
            await portal.call_async(self._start)
        except UsageError:
            raise
        except BaseException:  # a cancellation can come just as the start succeeds
            await self.close()
            raise
        return self

    async def close(self) -> None:
        await portal.call_async(self._close)

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class PlannedSandbox(AsyncSandbox):
    """For adapters, which make their own plans."""

    def __init__(self, plan: Plan, *, quiet: bool) -> None:
        self._prepare(plan, quiet=quiet)

    @property
    def live(self) -> LiveSandbox:
        """Its calls must be made on the library's own loop."""
        sandbox = self._operations.sandbox
        assert isinstance(sandbox, LiveSandbox)
        return sandbox
