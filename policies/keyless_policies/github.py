"""Narrows GitHub's presets to one repository, and knows the API's ways round a limit on pushes."""

import re
from typing import Any

from keyless_policies.errors import PolicyError

API, GIT = "api.github.com", "github.com"
# What `gh pr` and `gh issue` use, less those that move a branch or destroy anything.
GH_MUTATIONS = frozenset(
    """
    addComment updateIssueComment addLabelsToLabelable removeLabelsFromLabelable replaceActorsForAssignable
    createIssue updateIssue closeIssue reopenIssue pinIssue unpinIssue lockLockable unlockLockable
    createPullRequest updatePullRequest closePullRequest reopenPullRequest markPullRequestReadyForReview
    convertPullRequestToDraft addPullRequestReview requestReviews requestReviewsByLogin
    """.split()  # noqa: SIM905
)
# Writes that leave every ref where it is. The repository is OWNER/REPO, or unknown if it goes by its number.
_WRITE = re.compile(r"/(?:repos/([^/]+/[^/]+)|repositories/[^/]+)(/.*)?", re.IGNORECASE)
_MOVES_NO_REF = re.compile(
    r"/(issues|labels|milestones|comments|statuses|check-runs|git/(blobs|trees|commits|tags))(/.*)?"
    r"|/pulls(/\d+(/(comments|reviews|requested_reviewers)(/.*)?)?|/comments/.*)?|/commits/\w+/comments"
)
_NAMED = re.compile(r"([A-Za-z0-9-]+/(?!\.\.?(?::|$))[\w.-]+?)(?:\.git)?(?::(.+))?", re.ASCII)
_NOT_OF_A_REPOSITORY = ("/", "/rate_limit", "/meta", "/user", "/graphql")


def repository_whose_refs_move(path: str) -> str | None:
    """For a write by REST. Empty if it is not known which."""
    match = _WRITE.fullmatch(path)
    return (match[1] or "") if match and not _MOVES_NO_REF.fullmatch(match[2] or "") else None


def narrowed(preset: dict[str, Any], name: str, argument: str) -> dict[str, Any]:
    if not (named := _NAMED.fullmatch(argument)) or (named[2] and name != "github"):
        raise PolicyError(f"write {name}:OWNER/REPO" + ", or github:OWNER/REPO:BRANCHES" * (name == "github"))
    spellings = list(dict.fromkeys([named[1], named[1].lower()]))

    def paths_of(host: str, path: str) -> list[str]:
        if host == GIT:
            return [f"/{each}{end}{path.removeprefix('/*/*')}" for each in spellings for end in ("", ".git")]
        if path.startswith(("/repos/*/*", "/*/*")):
            return [path.replace("*/*", each, 1) for each in spellings]
        return [path] * (path in _NOT_OF_A_REPOSITORY)

    def rule_of(rule: dict[str, Any]) -> dict[str, Any]:
        host = rule["host"].removesuffix(":443")
        whole = ["/*/*/**"] if host in ("raw.githubusercontent.com", "codeload.github.com") else []
        if not (paths := rule.get("paths", whole)):
            return rule  # LFS objects, for which GitHub issues a token of their own
        rule = {**rule, "paths": [each for path in paths for each in paths_of(host, path)]}
        if "/graphql" in paths:
            rule["mutations"] = sorted(GH_MUTATIONS)
        if named[2] and "/*/*/git-receive-pack" in paths:
            rule["push"] = named[2].split(",")
        return rule

    secrets = {key: {**each, "to": list(map(rule_of, each["to"]))} for key, each in preset["secrets"].items()}
    return {**preset, "allow": list(map(rule_of, preset["allow"])), "secrets": secrets}
