"""Random work on both sides, with restarts and kills. Afterwards, every version can still be found."""

import os
import random
import re
import signal
import subprocess
from pathlib import Path

import pytest

from keyless import ContainerProvider
from tests.support.cli import json_lines, keyless
from tests.support.folders import sh

FILES = ("code", "gone", "old/file", "new/file")
SEEDS = range(int(os.environ.get("TEST_SEEDS", "3")))


class Side:
    """It owes each commit and stash, and each file's last content, unless it wrote over that itself."""

    def __init__(self, run):
        self.run = run

    def act(self, chance, name, version, owed):
        edit = f"mkdir -p $(dirname {name}); echo {version} >{name}"
        kind, script = chance.choice(
            [
                *[("edit", edit), ("commit", f"{edit}; git add {name}; git commit -qm {version}")] * 3,
                ("commit", f"{edit}; git checkout -qb {version}; git add {name}; git commit -qm {version}"),
                ("commit", f"{edit}; git add {name}; git stash -q -- {name}"),
                ("edit", f"rm -f {name}"),
                ("edit", f"git rm -qf --ignore-unmatch {name}; git commit -qm gone --allow-empty; git gc -q"),
            ]
        )
        print(self.run.__name__, script)
        owed.discard(self.run(f"cat {name} 2>/dev/null || :").strip())
        self.run(script)
        if version in script:
            owed.add(version if kind == "edit" else f"{version} ")
        return script


@pytest.mark.parametrize("options", [{"mount": "."}, {"copy": ".", "copy_out": "."}], ids=["mount", "copy"])
@pytest.mark.parametrize("seed", SEEDS)
def test_every_version_can_be_found(repository, options, seed):
    def in_sandbox(script):
        done = box.exec(["sh", "-ec", script])
        assert done.exit_code == 0, done.stderr.decode()
        return done.stdout.decode()

    def start():
        keyless("up", "dev", *(f"--{name.replace('_', '-')}={value}" for name, value in options.items()))
        return ContainerProvider(**options).acquire("dev")

    sh("for n in 1 2 3 4; do echo one | tee code$n gone$n old/file$n; done; git add .; git commit -qm more")
    chance, owed, commits, box = random.Random(seed), set(), [], start()
    sides = [Side(sh), Side(in_sandbox)]
    for number in range(20):
        name = f"{chance.choice(FILES)}{number // 4 or ''}"  # so that late work does not excuse an early loss
        for turn, side in enumerate(chance.sample(sides, chance.choice([1, 2, 2]))):
            commits += re.findall(r"commit -qm (v\S+)", side.act(chance, name, f"v{number}-{turn}", owed))
        print(event := chance.choices(["", "exec", "stop", "kill"], [14, 3, 1.5, 1.5])[0])
        if event == "exec":  # which brings the two sides into step
            keyless("exec", "dev", "true")
        elif event:
            owner = json_lines("ps", "--json")[0]["owner"]
            keyless("stop", "dev") if event == "stop" else os.kill(owner, signal.SIGKILL)
            box = start()
    keyless("rm", "dev")

    subjects = sh("git log --all --format=%s").split()
    assert [each for each in commits if each not in subjects] == []
    history = sh("git fsck --no-dangling 2>&1 >/dev/null; git log -m -p --all $(git stash list --format=%H)")
    committed = {line[1:] for line in history.splitlines() if line.startswith("+")}
    on_disk = set(subprocess.getoutput("grep -rh --exclude-dir=.git ^v .").split())
    lost = [
        each for each in owed if each.strip() not in committed | (set() if each.endswith(" ") else on_disk)
    ]
    assert (lost, len(owed) > 5, Path(".git/index.lock").exists()) == ([], True, False)
