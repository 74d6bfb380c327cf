"""A task's folder, read and checked. It is someone else's, so nothing in it may lead outside it."""

import hashlib
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from pathspec import GitIgnoreSpec
from pydantic import ValidationError

from keyless.spec.errors import TaskError, UsageError
from keyless.trials.config import AgentTable, Artifact, Healthcheck, StepTable, Table, TaskConfig, Verifier
from keyless.trials.environment import COMPOSE, DOCKERFILE, Environment
from keyless_policies import yamlfile
from keyless_policies.errors import PolicyError

_CANARY = re.compile(r"(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|$))*\s*", re.IGNORECASE)
_IGNORE_FILE = ".harborignore"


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
    solution: Path
    verifier_environment: Environment | None  # None if it shares the agent's


@dataclass(frozen=True)
class Task:
    folder: Path
    config: TaskConfig
    steps: Sequence[Step]
    digest: str
    environment: Environment
    ignored: Sequence[Path]

    @property
    def notes(self) -> list[str]:
        notes = [
            f"task.toml: {key} is not known, and has no effect" for key in sorted(self.config.unknown_keys())
        ]
        others = (path.name for path in self.environment.folder.glob("*compose.y*ml") if path.name != COMPOSE)
        return notes + [
            f"environment/{name} is only data: the one Compose file is {COMPOSE}" for name in others
        ]

    @property
    def environments(self) -> list[Environment]:
        return list(
            dict.fromkeys(
                [self.environment, *filter(None, (step.verifier_environment for step in self.steps))]
            )
        )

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


def chosen(tasks: dict[str, Path], wanted: Sequence[str], unwanted: Sequence[str]) -> dict[str, Path]:
    def matching(pattern: str) -> set[str]:
        if not (names := {name for name in tasks if fnmatch(name.casefold(), pattern.strip().casefold())}):
            raise UsageError(f"no task is named {pattern}: --dry-run lists them")
        return names

    names = set[str]().union(*map(matching, wanted or "*")).difference(*map(matching, unwanted))
    if not names:
        raise UsageError("--exclude-task leaves no task")
    return {name: folder for name, folder in tasks.items() if name in names}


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
    scopes = (
        scope
        for start in ("", "steps/*/")
        for name in ("tests", "solution")
        for scope in folder.glob(start + name)
    )
    digest, ignored = hashlib.sha256(), [path for scope in scopes for path in _ignored(scope)]
    for path in _files(folder, {output, *ignored}):
        digest.update(os.fsencode(path.relative_to(folder)) + b"\0" + _fingerprint(path, folder))
    for path in (
        each
        for each in ignored
        if each.name in ("test.sh", "solve.sh") and each.parent.name in ("tests", "solution")
    ):
        raise TaskError(f"{_IGNORE_FILE} leaves out {path.relative_to(folder)}, which is needed")
    config = parse_config(_text(folder / "task.toml"))
    steps = [_step(folder, config, table) for table in config.steps] or [_step(folder, config, None)]
    return Task(
        folder,
        config,
        steps,
        digest.hexdigest(),
        Environment(folder / "environment", config.environment),
        ignored,
    )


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
    apart = _verifiers_environment(top, folder, config, own)
    if not (apart and apart.has_tests):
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
        verifier.model_copy(
            update={
                "env": config.verifier.env | own.verifier.env,
                "collect": config.verifier.collect + own.verifier.collect,
            }
        ),
        tests,
        [*config.artifacts, *own.artifacts],
        {"reward": least} if isinstance(least, int | float) else least or {},
        own.healthcheck,
        (folder if (folder / "solution").exists() else top) / "solution",
        apart,
    )


def _verifiers_environment(top: Path, folder: Path, config: TaskConfig, own: StepTable) -> Environment | None:
    """An image of its own has the tests in it. With none, it is the agent's image, afresh."""
    if not (config.verifier.is_separate if own.verifier.is_separate is None else own.verifier.is_separate):
        return None
    table = own.verifier.environment or config.verifier.environment or config.environment
    for given, tests in (
        (own.verifier.environment, folder / "tests"),
        (config.verifier.environment, top / "tests"),
    ):
        if (image := given and given.docker_image) or any(
            (tests / name).is_file() for name in (DOCKERFILE, COMPOSE)
        ):
            return Environment(
                tests, table.model_copy(update={"docker_image": image or None}), has_tests=True
            )
    return Environment(
        top / "environment", table.model_copy(update={"docker_image": config.environment.docker_image})
    )


def _ignored(folder: Path, specs: Sequence[tuple[Path, GitIgnoreSpec]] = ()) -> Iterator[Path]:
    """In a folder of tests or of a solution. A deeper file's patterns win."""
    if (file := folder / _IGNORE_FILE).is_file() and not file.is_symlink():
        specs = [*specs, (folder, GitIgnoreSpec.from_lines(_text(file).splitlines()))]
        yield file
    for path in folder.iterdir() if folder.is_dir() and not folder.is_symlink() else ():
        says = (
            spec.check_file(f"{path.relative_to(top)}{'/' * path.is_dir()}").include
            for top, spec in specs[::-1]
        )
        if next((each for each in says if each is not None), False):
            yield path
        elif path.is_dir():
            yield from _ignored(path, specs)


def _overlaid[T: Table](general: T, own: T) -> T:
    names = own.model_fields_set | ({"allowed_hosts"} if "network_mode" in own.model_fields_set else set())
    return general.model_copy(update={name: getattr(own, name) for name in names})


def _files(folder: Path, left_out: set[Path]) -> Iterator[Path]:
    for parent, subfolders, files in folder.walk():
        subfolders[:] = sorted(
            name
            for name in subfolders
            if parent / name not in left_out and name not in (".git", "__pycache__")
        )
        yield from (parent / name for name in sorted(files) if parent / name not in left_out)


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
