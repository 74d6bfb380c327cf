"""Finds placeholders in the bodies that a secret has opted in to."""

from keyless_gateway.admission.grants import Case
from keyless_gateway.inspectors.seam import Inspector, Submission
from keyless_gateway.scrub import grpc


class _BodySearch(Inspector):
    name = "placeholders"

    def wants_request(self, case: Case) -> bool:
        return (
            case.facts.has_body
            and bool(case.swappable("body"))
            and not grpc.is_framed(case.facts.content_type)
            and not any(case.snapshot.secrets[name].signs for name in case.carried)
        )

    def read_request(self, case: Case, submission: Submission) -> frozenset[str]:
        return frozenset(submission.find_placeholders(submission.plain).values())


BODY_SEARCH = _BodySearch()
