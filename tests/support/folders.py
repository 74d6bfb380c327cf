"""Folders that belong to an ordinary user, also when root runs the tests."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.cli import KEYLESS

OWNER = os.getuid() or 4321


def give_away(folder):
    for path in (folder, *folder.rglob("*")) if os.getuid() == 0 else ():
        with suppress(FileNotFoundError):
            if path.lstat().st_uid != OWNER:
                os.lchown(path, OWNER, OWNER)


def sh(script):
    """As the user of the `repository` fixture."""
    env = {**os.environ, "PATH": f"{Path(KEYLESS).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-ec", script], text=True, env=env, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout + done.stderr
    give_away(Path(os.environ["TEST_FOLDER"]))
    return done.stdout


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text(errors="replace") for path in paths}
