"""Runs a step's verifier, so that its reward is its own."""

import hashlib
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import trio

from keyless.guest.client import CONFIRM_SECONDS, Guest, Note
from keyless.guest.program.framing import Channel
from keyless.spec.command import Exit
from keyless.spec.errors import ExecError, SetupError, TaskError
from keyless.trials.rewards import NAMES
from keyless.trials.stage import Stage, in_shell
from keyless.trials.task import Step, Task
from keyless_gateway import Broken
from keyless_policies.errors import KeylessError

_REWARDS, _TESTS = "/logs/verifier", "/tests"
_SUDO_IS_BARRED = b'"no new privileges" flag'


class Tampered(KeylessError):
    """No reward of this trial can be believed."""


@dataclass
class Verification:
    stage: Stage
    task: Task
    step: Step
    folder: Path
    had_company: bool = False  # other processes ran beside the verifier

    async def run(self, env: Mapping[str, str], timeout: float, *, is_last: bool) -> Exit:
        """Raises Tampered. What the agent left is held still, except while the verifier runs."""
        stage, guest, log = self.stage, self.stage.sandbox.container.guest, self.folder / "verifier.log"
        self.had_company = not self.step.verifier_environment and bool(await guest.signal_others("SIGSTOP"))
        await self._prepare()
        user = stage.user(self.step.verifier.user)
        env = env if self.step.verifier_environment else {**await stage.verifiers_variables(user), **env}
        witness = (
            await self._call_witness(own := await stage.sandbox.guest_of(user)) if self.had_company else None
        )
        await guest.signal_others("SIGCONT")
        ending = await stage.run(
            in_shell(f"{_TESTS}/test.sh"), user, env, timeout, log, is_witnessed=bool(witness)
        )
        if not self.step.verifier_environment:
            await guest.signal_others("SIGKILL" if is_last else "SIGSTOP")
        finding = await _finding(own, witness) if witness else None
        await stage.download(_REWARDS, self.folder / "verifier")
        await guest.signal_others("SIGCONT")
        if finding:
            self._check(finding)
            scripts = (
                path.read_bytes()
                for tests in self.step.tests
                for path in tests.glob("*.sh")
                if path.is_file()
            )
            if _SUDO_IS_BARRED in log.read_bytes() and any(b"sudo" in each for each in scripts):
                raise TaskError(
                    'its verifier cannot use sudo beside the agent\'s processes: give it `user = "root"`'
                )
        return ending

    async def _prepare(self) -> None:
        stage, apart, place = self.stage, self.step.verifier_environment, self.folder / "verifier"
        await stage.renew(_REWARDS)
        # A root agent can replace mv and rm, so we look for ourselves.
        await stage.download(_REWARDS, self.folder, place.name)
        if place.is_symlink() or not place.is_dir() or any(place.iterdir()):
            raise Tampered(f"{_REWARDS} could not be emptied before the verifier")
        if apart and apart.has_tests:
            return
        if await stage.clear(_TESTS):
            with suppress(FileNotFoundError):
                await stage.sandbox.container.guest.status(_TESTS)
                raise Tampered(f"{_TESTS} could not be emptied before the verifier")
        for tests in self.step.tests:
            await stage.upload(tests, _TESTS, self.task.ignored)
        if await stage.clear("/task"):
            await stage.upload(
                self.task.folder,
                "/task",
                [*self.task.solutions(), *self.task.ignored, self.task.folder / ".git"],
            )

    async def _call_witness(self, guest: Guest) -> Channel | None:
        channel = guest.open(
            "witness", rewards=guest.locate(_REWARDS), names=NAMES, tests=guest.locate(_TESTS)
        )
        try:
            with trio.fail_after(CONFIRM_SECONDS):
                if not (note := await guest.next_note(channel)).error:
                    return channel
        except (Broken, trio.TooSlowError):
            raise SetupError("the sandbox's guest stopped answering before the verifier") from None
        channel.close()
        await self.stage.sandbox.container.guest.signal_others("SIGKILL")
        self.stage.notes.append(
            f"what the agent left running was ended, as its writes cannot be told apart here: {note.cause}"
        )
        return None

    def _check(self, finding: Note) -> None:
        changed = [finding.path] * bool(finding.path)
        for name in NAMES:
            if (path := self.folder / "verifier" / name).is_file():
                with path.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() != finding.digests.get(name):
                        changed.append(f"{_REWARDS}/{name}")
        if changed:
            raise Tampered(f"a process that is not the verifier's wrote {changed[0]}")


async def _finding(guest: Guest, witness: Channel) -> Note:
    with closing(witness), suppress(Broken, ExecError), trio.move_on_after(CONFIRM_SECONDS):
        await witness.send_eof()
        if not (note := await guest.next_note(witness)).error:
            return note
    raise Tampered("what watched over the verifier's reward was ended")
