"""Tells one body from another for a question, so that an answer covers only true repeats."""

import hashlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING

from keyless_gateway.admission.facts import Facts
from keyless_gateway.admission.grants import Case
from keyless_gateway.inspectors.seam import Inspector, Submission
from keyless_policies.reasons import Reason

if TYPE_CHECKING:
    from mitmproxy.http import Request as Head


class _Contents(Inspector):
    name = "content"

    def wants_request(self, case: Case) -> bool:
        return (
            case.decision.reason is Reason.ALLOWED_BY_ANSWER
            and case.facts.has_body
            and not case.facts.content
        )

    def needs_body(self, case: Case, head: "Head") -> bool:
        """One that streams is like no other."""
        is_signed = any(case.snapshot.secrets[name].signs for name in case.carried)
        return not is_signed and 0 < int(head.headers.get("content-length", "0")) <= self.most_bytes

    def facts_from(self, case: Case, submission: Submission, facts: Facts) -> Facts:
        return replace(
            self.with_found(facts, frozenset()),
            content=hashlib.sha256(submission.body or os.urandom(16)).hexdigest(),
        )


CONTENTS = _Contents()
