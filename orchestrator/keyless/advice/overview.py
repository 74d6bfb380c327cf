"""A log's summary with its run's changed files, for `log summary` and the page."""

from collections.abc import Collection
from typing import Any

from keyless.host import runs
from keyless.host.files import read_record
from keyless.spec.settings import Settings
from keyless.workspaces.changes import Changes
from keyless_gateway import Reader, Row, Summary


def overview(
    settings: Settings,
    summary: Summary,
    reader: Reader | None,
    most: int | None,
    unfinished: Collection[Row] = (),
) -> dict[str, Any]:
    run = reader and runs.run_of(reader)
    changes = (run and read_record(runs.changes_file(settings, run), Changes)) or Changes()
    data, changed = summary.as_data(most, unfinished), changes.as_data(most)
    more = {name: len(getattr(changes, name)) - len(shown) for name, shown in changed.items()}
    return {**data, **changed, "more": {**data["more"], **more}}
