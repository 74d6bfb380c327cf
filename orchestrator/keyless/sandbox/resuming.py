"""Brings an agent's earlier conversations into a sandbox, and keeps a plain run's."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from keyless.host.background import open_background
from keyless.host.progress import Progress
from keyless.sandbox.live import LiveSandbox
from keyless.spec.errors import SandboxLost
from keyless_policies.errors import KeylessError


@asynccontextmanager
async def conversations_kept(sandbox: LiveSandbox, progress: Progress) -> AsyncIterator[None]:
    """A run without `--resume` gets nothing of an earlier one's. A named sandbox's stay in its home."""
    plan, conversations = sandbox.plan, sandbox.conversations
    if conversations and plan.settings.resume:
        await conversations.restore()
    if not conversations or plan.name is not None or plan.recipe:
        yield
        return
    try:
        async with open_background() as background:
            background.start(conversations.keep_saving)
            yield
    finally:
        with trio.CancelScope(shield=True):
            try:
                await conversations.save()
            except SandboxLost:
                pass
            except KeylessError as error:
                progress.warn(f"the conversation could not be kept for --resume: {error}")
