"""Runs a sandbox's one command as if it were this process: its streams, its signals and its exit code."""

import signal
from contextlib import suppress

import trio

from keyless.cli import report, stdio
from keyless.images.progress import Progress
from keyless.sandbox.live import LiveSandbox, open_sandbox
from keyless.sandbox.plan import Plan
from keyless.sandbox.process import Exit, Process
from keyless_gateway.errors import AuditError, ungrouped

SHELL = ("/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh")

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_INTERRUPTS_TO_GIVE_UP = 3


class Signals:
    """Forwards signals to the command. Before there is one, or on the third interrupt, they end the run."""

    def __init__(self, run: trio.CancelScope) -> None:
        self.process: Process | None = None
        self.exit_code = 0
        self._run = run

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


async def run_in_foreground(plan: Plan, quiet: bool) -> int:
    stdio.allow_many_descriptors()
    report.announce_privileges(plan)
    run = trio.CancelScope()
    signals = Signals(run)
    sandbox = ending = None
    try:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                await nursery.start(signals.watch)
                with run:
                    async with open_sandbox(plan, Progress(quiet=quiet)) as sandbox:
                        ending = await _run_command(sandbox, plan, signals)
                nursery.cancel_scope.cancel()
    finally:
        if ending:
            report.explain_ending(ending, plan.configuration.settings)
        if sandbox:
            report.summarise(sandbox, quiet=quiet)
    return ending.code if ending else signals.exit_code


async def _run_command(sandbox: LiveSandbox, plan: Plan, signals: Signals) -> Exit:
    settings, size = plan.configuration.settings, stdio.terminal_size()
    env = {"TERM": "xterm-256color"} if size and "TERM" not in settings.env else {}
    process = sandbox.process(plan.command or SHELL, env=env, timeout=settings.timeout, terminal=size)
    signals.process = process
    ending = await stdio.connect(process, raw=bool(size))
    with suppress(AuditError):  # the summary tells of it
        sandbox.session.log.note("exit", code=ending.code, outcome=ending.outcome)
    return ending
