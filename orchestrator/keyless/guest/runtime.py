"""Where the guest's interpreter and program lie in a container, and how they are started."""

import json
import sys
from collections.abc import Collection
from pathlib import Path

VOLUME_FOLDER = "/.keyless"
FOLDER = f"{VOLUME_FOLDER}/runtime"
PROGRAM = Path(__file__).with_name("program")

# No word here is `python`, which is what an agent's `pkill -f` looks for.
_INTERPRETER = [f"{FOLDER}/keyless", "--library-path", f"{FOLDER}/lib", f"{FOLDER}/bin/guest"]
_FLAGS = ["-I", "-S", "-X", "utf8", "-c"]


def guest_argv(file_bytes: int = 0) -> list[str]:
    options = json.dumps({"file_bytes": file_bytes, "is_contained": True})
    return [*_INTERPRETER, *_FLAGS, "from keyless_guest.main import main; main()", options]


def sidecar_argv(wire: str, host_ports: Collection[int]) -> list[str]:
    return [
        *_INTERPRETER,
        *_FLAGS,
        "from keyless_guest.sidecar import main; main()",
        wire,
        *map(str, host_ports),
    ]


def local_argv(view: object) -> list[str]:
    start = f"import sys; sys.path.append({str(PROGRAM.parent)!r}); from program.main import main; main()"
    return [
        sys.executable,
        *_FLAGS,
        start,
        json.dumps({"file_bytes": 0, "is_contained": False, "view": view}),
    ]
