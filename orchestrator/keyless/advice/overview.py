"""A log's summary with its run's changed files, for `log summary` and the page."""

from collections.abc import Collection, Sequence
from typing import Any

from keyless.host import runs
from keyless.host.files import read_record
from keyless.spec.settings import Settings
from keyless.workspaces.changes import Changes
from keyless_gateway import Reader, Row, Summary


def overview(
    settings: Settings,
    summary: Summary,
    readers: Sequence[Reader],
    most: int | None,
    unfinished: Collection[Row] = (),
) -> dict[str, Any]:
    changes = Changes()
    for path in filter(None, (runs.kept_with(settings, reader, "changes") for reader in readers)):
        found = read_record(path, Changes) or Changes(
            files={f"(the list {path} is damaged)": "unknown"} if path.exists() else {}
        )
        changes.files |= found.files
        changes.commits += found.commits
    data, changed = summary.as_data(most, unfinished), changes.as_data(most)
    more = {name: len(getattr(changes, name)) - len(shown) for name, shown in changed.items()}
    return {**data, **changed, "more": {**data["more"], **more}}
