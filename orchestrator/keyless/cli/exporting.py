"""`keyless log export`."""

import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

import keyless_gateway
from keyless.cli.reading import Logs
from keyless.host import runs
from keyless.host.text import counted, say
from keyless.spec.errors import UsageError
from keyless_gateway import Filter, Source, Verdict

_WRITERS = {"har": "write_har", "mitmproxy": "write_flows", "ocsf": "write_ocsf"}


def export_logs(logs: Logs, wanted: Filter, form: str, output: Path | None) -> None:
    def sources() -> Iterator[Source]:
        for reader in logs:
            yield (source := Source(reader, wanted, runs.kept_with(logs.settings, reader, "capture")))
            if source.missing:
                say(
                    f"the capture of {source.run} was full, or is gone: it lacks {counted(source.missing, 'exchange')}"
                )
            if source.changed:
                why = f"the captures of {counted(source.changed, 'exchange')} were changed, and are left out"
                logs.verdicts[f"{source.run}.capture"] = Verdict("tampered", why, 0)

    if form not in _WRITERS:
        raise UsageError("--format is har, mitmproxy or ocsf")
    if form == "mitmproxy" and not output and sys.stdout.isatty():
        raise UsageError("that format is not text: name a file with -o")
    with _created(output) if output else nullcontext(sys.stdout.buffer) as file:
        getattr(keyless_gateway, _WRITERS[form])(sources(), file)


def _created(path: Path) -> BinaryIO:
    try:
        return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))
    except OSError as error:
        raise UsageError(f"cannot create {path}: {error.strerror}. Name a new file") from None
