"""What rules say of the things that inspectors find in a request."""

from collections.abc import Collection

from keyless_policies.paths import name_matches, segments_match

PUSH, TOOLS, MUTATIONS = "push", "tools", "mutations"
# On an allow rule, these do not choose which requests it matches. They limit those, whichever other rule allows them too.
LIMITS = (PUSH, TOOLS)
DELETED = ":"  # before a ref, as git writes it


def whole_ref(name: str) -> str:
    mark = DELETED * name.startswith(DELETED)
    name = name.removeprefix(mark)
    return mark + (name if name.startswith("refs/") else f"refs/heads/{name}")


def names(key: str, patterns: Collection[str], found: str) -> bool:
    """Whether a rule that allows these patterns allows this."""
    if key == PUSH:
        return any(segments_match(whole_ref(each).split("/"), found.split("/")) for each in patterns)
    return any(name_matches(each, found) for each in patterns) if key == TOOLS else found in patterns


def touches(key: str, patterns: Collection[str], found: Collection[str]) -> bool:
    """Whether a rule that denies these patterns, or asks about them, concerns a request. Some servers ignore case."""
    if key not in LIMITS:
        return any(each in found for each in patterns)
    folded = [each.casefold() for each in patterns]
    return any(names(key, folded, each.removeprefix(DELETED * (key == PUSH)).casefold()) for each in found)
