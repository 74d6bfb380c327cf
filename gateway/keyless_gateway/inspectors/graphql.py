"""Lists the names and the mutations that a GraphQL request uses. An alias hides a field in the response, but not here."""

import re
from typing import Any

from keyless_gateway import limits
from keyless_gateway.admission.actions import githubs_push_rule, paths_of
from keyless_gateway.admission.grants import Case
from keyless_gateway.inspectors.seam import Inspector, Submission, pairs_in, unreadable
from keyless_policies import github
from keyless_policies.conditions import MUTATIONS

# Names have no escapes. Those in strings and comments count too, so no way of quoting can hide one.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def _queries_in(case: Case, submission: Submission) -> list[str]:
    pairs: list[tuple[str, object]] = [*submission.query]
    if submission.plain:
        body = submission.as_json()
        for each in body if isinstance(body, list) else [body]:
            pairs += each.items() if isinstance(each, dict) else [("query", None)]
        if "json" not in case.facts.content_type:  # a server may take the same bytes for a form
            pairs += pairs_in(submission.plain)
    queries = [value for name, value in pairs if name.casefold() == "query"]
    if not queries or not all(isinstance(query, str) for query in queries):
        raise unreadable("it has no GraphQL query as text")
    return list(map(str, queries))


def mutations_in(query: str, most_words: int = limits.GRAPHQL_TOKENS) -> frozenset[str]:
    """The first fields of every operation that is no query, whichever of them is to run."""
    from graphql import GraphQLError, language as ast  # only now, as it takes a tenth of a second

    try:
        document = ast.parse(query, no_location=True, max_tokens=most_words)
    except (GraphQLError, RecursionError):
        raise unreadable(f"its query is not valid GraphQL of up to {most_words} words") from None
    fragments, pending, found = dict[str, list[Any]](), list[Any](), set[str]()
    for each in document.definitions:
        if isinstance(each, ast.FragmentDefinitionNode):
            fragments.setdefault(each.name.value, []).extend(each.selection_set.selections)
        elif isinstance(each, ast.OperationDefinitionNode) and each.operation is not ast.OperationType.QUERY:
            pending += each.selection_set.selections
    while pending:
        if isinstance(node := pending.pop(), ast.FieldNode):
            found.add(node.name.value)
        elif isinstance(node, ast.InlineFragmentNode):
            pending += node.selection_set.selections
        else:
            pending += fragments.pop(node.name.value, ())
    return frozenset(found - {"__typename"})


class _GraphQl(Inspector):
    name = "graphql"

    def read_request(self, case: Case, submission: Submission) -> frozenset[str]:
        return frozenset(_NAME.findall(" ".join(_queries_in(case, submission))))


class _Mutations(Inspector):
    name = MUTATIONS
    judges = True

    def wants_request(self, case: Case) -> bool:
        request = case.request
        return super().wants_request(case) or bool(
            request.host == github.API
            and githubs_push_rule(case.snapshot.judge)
            and any("graphql" in path.lower().split("/")[:3] for path in paths_of(request))
        )

    def read_request(self, case: Case, submission: Submission) -> frozenset[str]:
        queries = set(_queries_in(case, submission))
        return frozenset().union(
            *(mutations_in(each, limits.GRAPHQL_TOKENS // len(queries)) for each in queries)
        )

    def recordable(self, named: frozenset[str], found: frozenset[str]) -> frozenset[str]:
        return frozenset(sorted(each[:100] for each in found)[:20])


GRAPHQL, GRAPHQL_MUTATIONS = _GraphQl(), _Mutations()
