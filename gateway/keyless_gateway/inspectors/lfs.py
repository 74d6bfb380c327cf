"""Says whether a Git LFS batch request is for downloads or uploads. Both are a POST to one path."""

from keyless_gateway.admission.grants import Case
from keyless_gateway.inspectors.seam import Inspector, Submission, unreadable


class _Lfs(Inspector):
    name = "lfs"

    def read_request(self, case: Case, submission: Submission) -> frozenset[str]:
        batch = submission.as_json()
        pairs = [*batch.items(), *submission.query] if isinstance(batch, dict) else []
        operations = [
            value for name, value in pairs if name.lower() == "operation"
        ]  # Go ignores a key's case
        if not operations or any(each not in ("download", "upload") for each in operations):
            raise unreadable("it is not an LFS batch whose operation is download or upload")
        return frozenset(operations)

    def recordable(self, named: frozenset[str], found: frozenset[str]) -> frozenset[str]:
        return found


LFS = _Lfs()
