"""A task's folder, read and checked. It is someone else's, so nothing in it may lead outside it."""

import hashlib
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from keyless.spec.errors import TaskError, UsageError
from keyless.trials.config import AgentTable, Artifact, Healthcheck, StepTable, Table, TaskConfig, Verifier
from keyless_policies import yamlfile
from keyless_policies.errors import PolicyError

_CANARY = re.compile(r"(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|$))*\s*", re.IGNORECASE)
_COMPOSE = re.compile(r"(docker-)?compose\.ya?ml", re.IGNORECASE)


@dataclass(frozen=True)
class Step:
    name: str | None  # None for a task without steps
    folder: Path
    instruction: str
    agent: AgentTable
    verifier: Verifier
    tests: Sequence[Path]  # later ones overlay earlier ones
    artifacts: Sequence[Artifact]
    min_reward: dict[str, float]
    healthcheck: Healthcheck | None


@dataclass(frozen=True)
class Task:
    folder: Path
    config: TaskConfig
    steps: Sequence[Step]
    digest: str

    @property
    def base(self) -> str | Path:
        return self.config.environment.docker_image or self.folder / "environment" / "Dockerfile"

    def solutions(self) -> list[Path]:
        return [self.folder / "solution", *self.folder.glob("steps/*/solution")]


def find_tasks(paths: Sequence[Path]) -> dict[str, Path]:
    """Each path is a task, or a folder with tasks somewhere below. They are keyed by distinct names."""
    folders: list[Path] = []
    for path in paths:
        before = len(folders)
        for folder, subfolders, files in (
            (path.parent if path.name == "task.toml" else path).resolve().walk(follow_symlinks=False)
        ):
            subfolders.sort()
            if "task.toml" in files:
                folders.append(folder)
                subfolders.clear()
        if len(folders) == before:
            raise UsageError(f"there is no task.toml in or below {path}")
    folders = list(dict.fromkeys(folders))
    names = [folder.name.casefold() for folder in folders]
    shared = os.path.commonpath(folders)
    return {
        folder.name if names.count(folder.name.casefold()) == 1 else str(folder.relative_to(shared)): folder
        for folder in folders
    }


def parse_config(text: str) -> TaskConfig:
    try:
        return TaskConfig.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise TaskError(
            f"task.toml is not valid TOML: {error}. {yamlfile.pasting_hint(text)}".strip()
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][:-1] if first["type"] != "value_error" else first["loc"]))
        raise TaskError(
            f"task.toml: {f'[{place}] ' * bool(place)}{yamlfile.explain(TaskConfig, first)}"
        ) from None


def load_task(folder: Path, output: Path) -> Task:
    digest = hashlib.sha256()
    for path in _files(folder, output):
        digest.update(os.fsencode(path.relative_to(folder)) + b"\0" + _fingerprint(path, folder))
    config = parse_config(_text(folder / "task.toml"))
    for path in (folder / "environment").glob("*"):
        if _COMPOSE.fullmatch(path.name):
            raise TaskError(f"environment/{path.name}: keyless does not support Compose files")
    steps = [_step(folder, config, table) for table in config.steps] or [_step(folder, config, None)]
    task = Task(folder, config, steps, digest.hexdigest())
    if isinstance(task.base, Path) and not task.base.is_file():
        raise TaskError("it needs environment/Dockerfile, or `docker_image` under [environment]")
    return task


def check_script(path: Path) -> None:
    if not path.is_file():
        raise TaskError(f"{path} is missing")
    with path.open("rb") as file:
        start = file.readline(1000)
    if start.startswith(b"\xef\xbb\xbf") or start.endswith(b"\r\n"):
        raise TaskError(
            f"{path} has Windows line ends or a byte order mark, which no shell can run: save it without"
        )


def _step(top: Path, config: TaskConfig, table: StepTable | None) -> Step:
    folder = top / "steps" / table.name if table else top
    own = table or StepTable(name="only")
    tests = [each / "tests" for each in dict.fromkeys([top, folder]) if (each / "tests").is_dir()]
    check_script(
        next((each for each in tests[::-1] if (each / "test.sh").exists()), folder / "tests") / "test.sh"
    )
    if (setup := folder / "workdir" / "setup.sh").exists():
        check_script(setup)
    text = _text(folder / "instruction.md").replace("\r\n", "\n")
    verifier = _overlaid(config.verifier, own.verifier)
    least = own.min_reward
    return Step(
        (table and table.name) or None,
        folder,
        _CANARY.sub("", text, count=1),
        _overlaid(config.agent, own.agent),
        verifier.model_copy(update={"env": config.verifier.env | own.verifier.env}),
        tests,
        [*config.artifacts, *own.artifacts],
        {"reward": least} if isinstance(least, int | float) else least or {},
        own.healthcheck,
    )


def _overlaid[T: Table](general: T, own: T) -> T:
    names = own.model_fields_set | ({"allowed_hosts"} if "network_mode" in own.model_fields_set else set())
    return general.model_copy(update={name: getattr(own, name) for name in names})


def _files(folder: Path, output: Path) -> Iterator[Path]:
    for parent, subfolders, files in folder.walk():
        subfolders[:] = sorted(
            name for name in subfolders if parent / name != output and name not in (".git", "__pycache__")
        )
        yield from (parent / name for name in sorted(files))


def _fingerprint(path: Path, folder: Path) -> bytes:
    if path.is_symlink():
        if not Path(os.path.realpath(path)).is_relative_to(folder):
            raise TaskError(
                f"{path.relative_to(folder)} is a link that leads out of the task's folder: put the file itself there"
            )
        return os.fsencode(path.readlink())
    try:
        if not path.is_file():
            raise TaskError(f"{path.relative_to(folder)} is not a regular file")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror}") from None


def _text(path: Path) -> str:
    try:
        return yamlfile.read_file(path, str(path)).decode("utf-8-sig")
    except PolicyError as error:
        raise TaskError(str(error)) from None
    except UnicodeDecodeError:
        raise TaskError(f"{path} is not UTF-8 text: save it as UTF-8") from None
