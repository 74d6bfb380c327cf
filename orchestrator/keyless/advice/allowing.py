"""Adds one rule to a policy file, so that exactly that much more is allowed."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keyless.host.files import write_whole
from keyless.library.options import make_plan
from keyless.spec.errors import UsageError
from keyless.workspaces import acceptance
from keyless_policies.additions import allowing
from keyless_policies.coverage import caveats, covers
from keyless_policies.editing import RuleData, inline, with_allowed
from keyless_policies.load import parse_rule
from keyless_policies.yamlfile import read_file


def add_rule(file: Path, data: RuleData) -> list[str]:
    """Returns what to tell the user."""
    rule = parse_rule(data)
    with _one_at_a_time(file):
        plan = make_plan(file, {}, content=(content := read_file(file, str(file))))
        before = plan.policy
        for other in before.allow:
            if (
                covers(other, rule)
                and other.private >= rule.private
                and other.protocol == rule.protocol
                and not rule.conditions
            ):
                return [f"that is already allowed, by {other.origin}"]
        first, *further = (each for _, each in allowing(before, data))
        added = [*further, first]
        make_plan(file, {}, content=(edited := with_allowed(content, str(file), added)))
        was_accepted = not acceptance.changes(before, plan.settings)
        write_whole(file, edited)
        if was_accepted:
            acceptance.accept(plan.settings, file.absolute(), edited)
    return [
        f"added to {file}: {', '.join(map(inline, added))}",
        *caveats(before, rule),
    ]


@contextmanager
def _one_at_a_time(file: Path) -> Iterator[None]:
    try:
        folder = os.open(file.resolve().parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None
