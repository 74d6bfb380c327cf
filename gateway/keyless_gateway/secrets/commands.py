"""Runs a secret's command. If it fails or is given up, nothing that it started stays."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import trio

from keyless_gateway import limits
from keyless_gateway.errors import SecretError
from keyless_policies.model import CommandSource


async def output_of(
    command: CommandSource, *, environ: Mapping[str, str], most_bytes: int, may_prompt: bool
) -> bytes:
    """It stops reading once it has over `most_bytes`."""
    program = command.argv[0]
    # Only our own process group can ask for a passphrase on our terminal.
    has_own_group = not (may_prompt and _has_terminal())
    try:
        process = await trio.lowlevel.open_process(
            command.argv,
            cwd=command.folder,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # it may print the value
            start_new_session=has_own_group,
        )
    except OSError as error:
        hint = ". Give the program and each argument as separate list items" if " " in program else ""
        raise SecretError(f"cannot run {program}: {error.strerror}{hint}") from None
    assert process.stdout
    output, succeeded = b"", False
    try:
        with trio.fail_after(limits.SECRET_COMMAND_SECONDS):
            while chunk := await process.stdout.receive_some():
                if len(output := output + chunk) > most_bytes:
                    return output
            if code := await process.wait():
                raise SecretError(f"{program} exited with {code}. Run it yourself to see why")
            succeeded = True
    except trio.TooSlowError:
        raise SecretError(
            f"{program} did not finish in {limits.SECRET_COMMAND_SECONDS:.0f} seconds"
        ) from None
    finally:
        if not succeeded:
            family = list(_descendants(process.pid)) if process.poll() is None else []
            for pid in (*family, *[-process.pid] * has_own_group):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            process.kill()
        with trio.CancelScope(shield=True):
            await process.stdout.aclose()
            await process.wait()
    return output


def _has_terminal() -> bool:
    with suppress(OSError), Path("/dev/tty").open("rb"):
        return True
    return False


def _descendants(pid: int) -> Iterator[int]:
    """Those that Linux lists, which includes any that have left the group."""
    with suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, listing.read_text().split()):
                yield child
                yield from _descendants(child)
