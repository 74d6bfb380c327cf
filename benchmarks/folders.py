"""What sharing a folder costs."""

import os
import random
import shutil
import subprocess

from benchmarks.starts import command, timed
from tests.support.cli import KEYLESS
from tests.support.pki import HOST, KEY

CLUTTERED, SIZES = 60_000, (20_000, 200_000)


def fill(folder, count):
    """Files of up to 4 KB, 20 to a folder. Five in six are packages."""
    chance = random.Random(count)
    folder.mkdir()
    for number in range(count):
        top = "src" if number < count // 6 else "node_modules"
        (parent := folder / top / f"a{number // 400}" / f"b{number // 20}").mkdir(parents=True, exist_ok=True)
        (parent / f"{number}.js").write_text(chance.randbytes(chance.randrange(2000)).hex())
    return folder


def repository(folder, count):
    fill(folder, count)
    script = f"""git init -q; printf 'node_modules\\n.env\\n' >.gitignore; printf 'TOKEN={KEY}\\nA_KEY=b\\n' >.env
        git add .; git -c user.name=a -c user.email=a@example.test -c gc.auto=0 commit -qm one; git gc -q"""
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    return folder


def run(*flags):
    """Milliseconds, with one secret to search for."""
    os.environ["TOKEN"] = KEY
    return timed(command(KEYLESS, "run", "--root", "--secret", f"TOKEN={HOST}", *flags, "true"))


def copies(folder, image):
    container = subprocess.check_output(["docker", "create", image, "true"], text=True).strip()
    try:
        plain = timed(command("docker", "cp", f"{folder}/.", f"{container}:/workspace"))
    finally:
        command("docker", "rm", container)()
    found = {
        "docker cp": plain,
        "--copy": run("--copy", folder),
        "and --copy-out": run("--copy", folder, "--copy-out", folder),
    }
    shutil.rmtree(folder)
    return found
