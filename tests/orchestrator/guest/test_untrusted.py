"""The host's side against a guest that lies, stalls, floods or dies. The clock is a mock."""

import json
import tracemalloc
from itertools import repeat

import pytest
import trio

from keyless import FileTooLarge, SandboxLost, WorkspaceError
from keyless.guest import client
from keyless.guest.process import GuestProcess
from keyless.guest.program import trees
from keyless.guest.program.framing import CLOSE, CREDIT, DATA, ERRORS, HEAD, NOTE, OPEN, WINDOW, frame
from keyless.spec.command import Capture, Command
from keyless.workspaces.unpacking import Unpacker
from tests.support.guests import container_with

TIMEOUT = 5
BLOCK = frame(DATA, 1, bytes(WINDOW // 8))


def note(**fields):
    return frame(NOTE, 1, json.dumps(fields).encode())


def saying(*frames, then=(), pause=0):
    async def behave(say):
        for each in frames:
            await say(each)
        for each in then:
            await say(each)
            await trio.sleep(pause)

    return behave


LIES = {
    "says nothing": saying(),
    "never confirms the end": saying(note(pid=7)),
    "cannot end it": saying(
        note(pid=7), then=[b"\6" + bytes(8), note(code=137, ended=False)], pause=TIMEOUT + 1
    ),
    "dies": saying(note(pid=7), b""),
    "sends garbage": saying(b"\xff" * 20),
    "opens a channel": saying(frame(OPEN, 9, b"{}")),
    "announces a huge frame": saying(HEAD.pack(DATA, 1, 2**31)),
    "overruns the window": saying(BLOCK * 9),
    "overruns it in crumbs": saying((frame(DATA, 1, b"a") + frame(ERRORS, 1, b"a")) * 10_000),
    "nests a note": saying(frame(NOTE, 1, b"[" * 16_000)),
    "gives a code that is text": saying(note(code="0")),
    "closes with no result": saying(frame(CLOSE, 1)),
    "floods with notes": saying(then=repeat(note(pid=7, cause="x" * 15_000) * 20), pause=0.2),
    "floods with output": saying(note(pid=7), then=repeat(BLOCK), pause=0.05),
    "exits and floods": saying(note(code=0), then=repeat(BLOCK), pause=0.001),
    "exits and drips": saying(note(code=0), then=repeat(frame(DATA, 1, b"a")), pause=3),
}


@pytest.mark.parametrize("lie", LIES)
async def test_a_time_out_holds_and_the_container_goes(lie, autojump_clock):
    tracemalloc.start()
    async with container_with(LIES[lie]) as container:
        with trio.fail_after(TIMEOUT + client.CONFIRM_SECONDS + 1), pytest.raises(SandboxLost):
            await GuestProcess(container, Command(["a"], timeout=TIMEOUT)).run(None, Capture(99), Capture(99))
        await container.gone.wait()
        assert container.was_removed
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * WINDOW


async def test_credit_from_a_guest_that_does_not_read_fills_no_memory(autojump_clock):
    class Endless:
        taken = 0

        def __aiter__(self):
            return self

        async def __anext__(self):
            self.taken += 1
            return bytes(WINDOW)

    generous = saying(then=repeat(frame(CREDIT, 1, WINDOW.to_bytes(4))), pause=0.01)
    async with container_with(generous, reads=False) as container:
        with pytest.raises(SandboxLost):
            await GuestProcess(container, Command(["a"], timeout=1)).run(
                stdin := Endless(), Capture(9), Capture(9)
            )
    assert 1 < stdin.taken < 8


@pytest.mark.parametrize(
    ("behave", "error"),
    [
        (saying(), SandboxLost),
        (saying(frame(DATA, 1, b"half"), b""), SandboxLost),
        (saying(frame(DATA, 1, b"half"), frame(CLOSE, 1)), SandboxLost),
        (saying(then=repeat(BLOCK), pause=0.001), FileTooLarge),
        (saying(note(error="errorcode"), frame(CLOSE, 1)), OSError),
    ],
)
async def test_a_file_is_never_given_in_part_or_without_end(behave, error, autojump_clock):
    async with container_with(behave) as container:
        with trio.fail_after(client.SILENT_SECONDS + 1), pytest.raises(error):
            await container.guest.read("/a", WINDOW)


@pytest.mark.parametrize(
    "sent",
    [
        trees.Entry(trees.FILE, 0o644, 0, 9, "a").packed() + b"short",
        trees.Entry(trees.LINK, 0o644, 0, 2**40, "a").packed(),
        trees.Entry(trees.FILE, 0o644, 0, 2**63, "a").packed(),
        trees.Entry(trees.FILE, 0o644, 0, 0, "a\0b").packed(),
    ],
)
async def test_a_tree_that_makes_no_sense_writes_nothing(sent, tmp_path):
    async with container_with(saying(frame(DATA, 1, sent), note(), frame(CLOSE, 1))) as container:
        with pytest.raises(WorkspaceError):
            await Unpacker(tmp_path, 1000).take(container.guest, "/a", ["a"])
    assert list(tmp_path.iterdir()) == []


async def test_processes_that_are_not_confirmed_gone_take_the_sandbox_with_them(autojump_clock):
    async with container_with(saying(note(ended=False))) as container:
        with pytest.raises(SandboxLost, match="could not be ended"):
            await container.end_processes()
        assert container.was_removed
