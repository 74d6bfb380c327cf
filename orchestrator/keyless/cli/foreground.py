"""Runs a sandbox's one command as if it were this process: its streams, its signals and its exit code."""

import os
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import trio

from keyless.cli import report, stdio, terminal
from keyless.host.files import allow_many_descriptors
from keyless.host.progress import Progress
from keyless.host.text import printable, say
from keyless.sandbox.calls import SandboxCalls
from keyless.spec.command import STOPPED_CODE, TIMEOUT_CODE, Command, Exit, Process
from keyless.spec.plan import Plan
from keyless_gateway import ungrouped

if TYPE_CHECKING:
    from keyless.sandbox.live import LiveSandbox

SHELL = ("/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh")

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_INTERRUPTS_TO_GIVE_UP = 3


class Signals:
    """Forwards signals to the command. Before there is one, or on the third interrupt, they end the run."""

    def __init__(self, run: trio.CancelScope, progress: Progress) -> None:
        self.process: Process | None = None
        self.exit_code = 0
        self._run = run
        self._progress = progress

    async def watch(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        interrupts = 0
        with trio.open_signal_receiver(signal.SIGWINCH, *_FORWARDED) as received:
            async with trio.open_nursery() as sending:
                task_status.started()
                async for number in received:
                    interrupts += number == signal.SIGINT
                    if number == signal.SIGWINCH:
                        if self.process and (size := stdio.terminal_size()):
                            sending.start_soon(self.process.resize, *size)
                    elif self.process and interrupts < _INTERRUPTS_TO_GIVE_UP:
                        sending.start_soon(self.process.signal, signal.Signals(number).name)
                    else:
                        self.exit_code = 128 + number
                        self._run.cancel()
                        self._progress.interrupt()


@asynccontextmanager
async def forwarding_signals(progress: Progress) -> AsyncIterator[Signals]:
    with ungrouped():
        async with trio.open_nursery() as nursery:
            with trio.CancelScope() as run:
                await nursery.start((signals := Signals(run, progress)).watch)
                yield signals
            nursery.cancel_scope.cancel()


async def run_in_foreground(plan: Plan, command: Sequence[str], prompt: str | None, quiet: bool) -> int:
    from keyless.library.named.lasting import open_unnamed

    async def end_when_over(sandbox: "LiveSandbox") -> None:
        await sandbox.until_over()
        if not sandbox.container.gone.is_set():
            why.append(sandbox.why_stopping)
            signals.exit_code = STOPPED_CODE if sandbox.was_stopped else TIMEOUT_CODE
            nursery.cancel_scope.cancel()

    allow_many_descriptors()
    sandbox, progress, why = None, Progress(quiet=quiet), list[str]()
    try:
        async with (
            forwarding_signals(progress) as signals,
            open_unnamed(plan, progress) as sandbox,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(end_when_over, sandbox)
            await attach(
                sandbox,
                Command(
                    command or await agent_or_shell(sandbox, prompt, {}),
                    env=plan.settings.env,
                    keeps_awake=False,
                ),
                signals,
            )
            nursery.cancel_scope.cancel()
    finally:
        for line in why:  # once the terminal is ours again
            say(line)
        if sandbox:
            report.summarise(sandbox.session.log, sandbox.run_id, plan.policy.path, quiet=quiet)
            report.tell_changes(plan.settings, sandbox.run_id, quiet=quiet)
    return signals.exit_code


async def exec_in_foreground(sandbox: SandboxCalls, command: Command) -> int:
    async with forwarding_signals(Progress()) as signals:
        await attach(sandbox, command, signals)
    return signals.exit_code


async def agent_or_shell(
    sandbox: SandboxCalls, prompt: str | None, choices: Mapping[str, Any]
) -> Sequence[str]:
    argv, note = await sandbox.agent_command(prompt, choices)
    if note:
        say(printable(note))
    return argv or SHELL


async def attach(sandbox: SandboxCalls, command: Command, signals: Signals) -> Exit:
    size = stdio.terminal_size()
    env = {**terminal.abilities(os.environ), **command.env} if size else command.env
    signals.process = sandbox.process(replace(command, env=env, terminal=size))
    ending = await stdio.connect(signals.process, raw=bool(size))
    signals.process, signals.exit_code = None, ending.code
    report.explain_ending(ending)
    return ending
