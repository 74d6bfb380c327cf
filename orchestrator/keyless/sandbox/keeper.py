"""The shell that keeps a sandbox's container alive, and answers small questions about it.

It uses only built-in commands, so it answers even when the process limit is reached. A root agent can
interfere with it, so no promise rests on what it says.
"""

import trio

from keyless.engines.attach import Attachment
from keyless_gateway import Broken

_ANSWER_SECONDS = 2
_START_SECONDS = 60
OOM_KILLS = """
n=0; for f in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
    [ -r $f ] && while read -r k v; do [ "$k" = oom_kill ] && n=$v; done <$f
done"""


class Keeper:
    def __init__(self, attachment: Attachment) -> None:
        self.gone = trio.Event()
        self.last_words = b""
        self.pid = 0
        self._attachment = attachment
        self._turn = trio.Lock()
        self._asked = 0
        self._answer: int | None = None
        self._answered = trio.Event()

    async def listen(self) -> None:
        """Returns when the container has ended."""
        pending = b""
        try:
            while frame := await self._attachment.receive():
                self.last_words = (self.last_words + frame[1])[-1000:]
                *lines, pending = (pending[-100:] + frame[1]).split(b"\n")
                for line in lines:
                    number, _, answer = line[:40].partition(b" ")
                    if number == b"%d" % self._asked and answer.isdigit():
                        self._answer = int(answer)
                        self._answered.set()
        finally:
            self.gone.set()
            self._answered.set()

    async def oom_kills(self) -> int | None:
        """Docker's own OOMKilled stays false when the victim is not the container's first process."""
        return await self.ask(OOM_KILLS, _ANSWER_SECONDS)

    async def has_exited(self, pid: int) -> bool:
        return await self.ask(f"n=1; [ -d /proc/{pid} ] && n=0", _ANSWER_SECONDS) == 1

    async def ask(self, script: str, patience: float = _START_SECONDS) -> int | None:
        """The number that the script leaves in $n."""
        with trio.move_on_after(patience):
            async with self._turn:
                self._asked, self._answer, self._answered = self._asked + 1, None, trio.Event()
                try:
                    await self._attachment.send(f"{script}; echo {self._asked} $n\n".encode())
                except Broken:
                    return None
                if not self.gone.is_set():
                    await self._answered.wait()
                return self._answer
        return None
