"""What a sandbox has used in all. With a file, that outlasts a restart and a crash."""

import json
from collections.abc import Mapping
from pathlib import Path

from keyless_gateway.errors import AuditError


class Ledger:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._amounts: dict[str, float] = {}
        try:
            if path and path.exists():
                self._amounts = {key: float(amount) for key, amount in json.loads(path.read_bytes()).items()}
        except (OSError, ValueError, TypeError, AttributeError):
            raise AuditError(f"{path} cannot be read. Delete it to start the sandbox's counts anew") from None

    def __getitem__(self, key: str) -> float:
        return self._amounts.get(key, 0)

    def add(self, amounts: Mapping[str, float]) -> None:
        """Raises AuditError, and then they count only until the sandbox stops."""
        self._amounts |= {key: self[key] + amount for key, amount in amounts.items()}
        if self._path:
            draft = self._path.with_suffix(".new")
            try:
                draft.write_text(json.dumps(self._amounts))
                draft.replace(self._path)
            except OSError as error:
                raise AuditError(f"cannot write {self._path}: {error.strerror}") from None
