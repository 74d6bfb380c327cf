"""Lists the names that a GraphQL request uses. An alias hides a field in the response, but not here."""

import re

from keyless_gateway.admission.grants import Case
from keyless_gateway.inspectors.seam import Inspector, Submission, pairs_in, unreadable

# Names have no escapes. Those in strings and comments count too, so no way of quoting can hide one.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class _GraphQl(Inspector):
    name = "graphql"

    def read_request(self, case: Case, submission: Submission) -> frozenset[str]:
        pairs: list[tuple[str, object]] = [*submission.query]
        if submission.plain:
            body = submission.as_json()
            for each in body if isinstance(body, list) else [body]:
                pairs += each.items() if isinstance(each, dict) else [("query", None)]
            if "json" not in case.facts.content_type:  # a server may take the same bytes for a form
                pairs += pairs_in(submission.plain)
        queries = [value for name, value in pairs if name.lower() == "query"]
        if not queries or not all(isinstance(query, str) for query in queries):
            raise unreadable("it has no GraphQL query as text")
        return frozenset(_NAME.findall(" ".join(map(str, queries))))


GRAPHQL = _GraphQl()
