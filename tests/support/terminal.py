import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
from contextlib import contextmanager

from tests.support.cli import KEYLESS

_ESCAPES = re.compile(rb"\x1b(\[[0-9;?<>= ]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|.)|\s")


class Terminal:
    def __init__(self, controller, process):
        self.controller, self.process, self.screen = controller, process, b""

    def read_until(self, words):
        """Programs draw a space by moving the cursor, so spaces are ignored."""
        while words.replace(" ", "").encode() not in (shown := _ESCAPES.sub(b"", self.screen)):
            assert select.select([self.controller], [], [], 60)[0], shown[-2000:]
            self.screen += os.read(self.controller, 65536)
        self.screen = b""

    def type(self, keys):
        os.write(self.controller, keys.encode())


@contextmanager
def in_terminal(*args, env, cwd=None):
    controller, terminal = pty.openpty()
    fcntl.ioctl(controller, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(
        [KEYLESS, *map(str, args)], env={**os.environ, **env}, cwd=cwd, **streams
    ) as process:
        try:
            yield Terminal(controller, process)
        finally:
            process.kill()
            os.close(controller)
            os.close(terminal)
