"""Makes an image's own programs trust the gateway when their variables have been cleared, as agents do to MCP servers."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from keyless.spec.furniture import GIT_CONFIG
from keyless_certs import trust

DEFAULTS = "/etc/keyless/env.sh"
PYTHON_FOLDER = "/etc/keyless/python"
SYSTEM_GIT_CONFIG = "/etc/gitconfig"
QUESTION = f"""
for name in node uv uvx; do
    found=$(command -v $name) && echo "program $found $(readlink -f "$found")"
done
for python in python3 /usr/bin/python3; do
    found=$($python -I -c 'import os; print(os.path.dirname(os.__file__))')/sitecustomize.py &&
        {{ [ -L "$found" ] || [ ! -e "$found" ]; }} && echo "python $found"
done
found=$(readlink -f "$(command -v java)") && found=$(readlink -f "${{found%/bin/java}}/lib/security/cacerts") &&
    [ -f "$found" ] && echo "java $found"
found=$(readlink -f /etc/pki/tls/certs/ca-bundle.crt) && [ -f "$found" ] && echo "bundle $found"
echo "git"; cat {SYSTEM_GIT_CONFIG}; true
"""

_FINDING = re.compile(r"^(\w+) (/(?:usr|opt|etc)/[\w./+-]+)(?: (/\S+))?$", re.MULTILINE)
_BEFORE_THE_USUAL = "/usr/local/sbin"


@dataclass(frozen=True)
class Programs:
    answer: str  # the image's, to the question

    def files(self, trusted: Mapping[str, bytes]) -> dict[str, bytes]:
        """`trusted` are the files of trust, by path."""
        findings, _, git_config = f"\n{self.answer}".partition("\ngit\n")
        files = {
            f"{PYTHON_FOLDER}/sitecustomize.py": _python_hook(),
            SYSTEM_GIT_CONFIG: f"[include]\n\tpath = {GIT_CONFIG}\n{git_config}".encode(),
        }
        for kind, path, real in _FINDING.findall(findings):
            if kind == "program" and (real != path or not path.startswith(_BEFORE_THE_USUAL)):
                place = path if real != path else f"{_BEFORE_THE_USUAL}/{Path(path).name}"
                files[place] = f'#!/bin/sh\n. {DEFAULTS}\nexec {shlex.quote(real)} "$@"\n'.encode()
            elif kind in ("python", "java", "bundle"):
                files[path] = {"python": _python_hook(), "java": trusted[trust.JAVA_STORE]}.get(
                    kind, trusted[trust.BUNDLE]
                )
        return {path: content for path, content in files.items() if "/../" not in path}


def defaults(variables: Mapping[str, str]) -> bytes:
    lines = (
        f'[ "${{{name}+set}}" ] || export {name}={shlex.quote(text)}\n' for name, text in variables.items()
    )
    return "".join(lines).encode()


@cache
def _python_hook() -> bytes:
    return (Path(__file__).parent / "inside" / "sitecustomize.py").read_bytes()
