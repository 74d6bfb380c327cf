"""The owner that `keyless up` leaves behind. Its plan comes on stdin, and its answer goes to stdout."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import trio
from pydantic import TypeAdapter

from keyless.host.files import allow_many_descriptors
from keyless.host.progress import Progress
from keyless.host.text import say
from keyless.library.named import owner
from keyless.library.named.failures import describe_error, raise_if_error
from keyless.library.named.records import Place
from keyless.library.named.remote import RemoteSandbox
from keyless.spec.plan import Plan
from keyless_gateway import ungrouped
from keyless_policies.errors import KeylessError


def start(plan: Plan, *, quiet: bool) -> None:
    """Returns when the sandbox runs."""
    command = [sys.executable, "-P", "-m", __name__]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    assert process.stdin
    assert process.stdout
    data = TypeAdapter(Plan).dump_python(replace(plan, host_variables={}), mode="json", by_alias=True)
    try:
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.dumps([data, quiet]).encode())
        ended = describe_error(KeylessError("the sandbox's owner ended before it was ready"))
        answer = json.loads(line) if (line := process.stdout.readline()) else ended
    except BaseException:
        process.terminate()
        process.wait()
        raise
    if answer:
        process.wait()
    raise_if_error(answer)


async def _main(plan: Plan, quiet: bool) -> None:
    is_ready, finished = False, trio.Event()

    def answer(error: KeylessError | None) -> None:
        with suppress(BrokenPipeError):
            os.write(1, json.dumps(describe_error(error) if error else {}).encode() + b"\n")

    def ready(_: RemoteSandbox) -> None:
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
    data, quiet = json.load(sys.stdin)
    trio.run(_main, replace(TypeAdapter(Plan).validate_python(data), host_variables=os.environ), quiet)
