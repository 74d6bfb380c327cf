"""The owner that `keyless up` leaves behind. Its plan comes on stdin, and its answer goes to stdout."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress

import trio

from keyless.hostfiles import allow_many_descriptors
from keyless.images.progress import Progress
from keyless.named import owner
from keyless.named.records import Place
from keyless.named.remote import Remote
from keyless.sandbox.plan import Plan
from keyless.text import say
from keyless_gateway import ungrouped
from keyless_policies.errors import KeylessError


def start(plan: Plan, *, quiet: bool) -> None:
    """Returns when the sandbox runs."""
    command = [sys.executable, "-P", "-m", __name__]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    assert process.stdin
    assert process.stdout
    try:
        with process.stdin:
            pickle.dump((plan, quiet), process.stdin)
        error = pickle.load(process.stdout)
    except (EOFError, BrokenPipeError):
        error = KeylessError("the sandbox's owner ended before it was ready")
    except BaseException:
        process.terminate()
        process.wait()
        raise
    if error:
        process.wait()
        raise error


async def _main(plan: Plan, quiet: bool) -> None:
    is_ready, finished = False, trio.Event()

    def answer(error: KeylessError | None) -> None:
        with suppress(BrokenPipeError):
            os.write(1, pickle.dumps(error))

    def ready(_: Remote) -> None:
        nonlocal is_ready
        is_ready = True
        answer(None)
        os.chdir("/")
        with Place.of(plan.settings, plan.name or "").messages.open("a") as messages:
            os.dup2(messages.fileno(), 1)
            os.dup2(messages.fileno(), 2)

    async def stop_on_signal() -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as received:
            await anext(received)
            nursery.cancel_scope.cancel()
            with trio.CancelScope(shield=True):
                await finished.wait()

    try:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stop_on_signal)
                try:
                    await owner.acquire(plan, Progress(quiet=quiet), ready)
                finally:
                    finished.set()
                nursery.cancel_scope.cancel()
    except KeylessError as error:
        say(str(error)) if is_ready else answer(error)


if __name__ == "__main__":
    allow_many_descriptors()
    trio.run(_main, *pickle.load(sys.stdin.buffer))
