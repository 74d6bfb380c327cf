"""Gives the sandbox's user a name in any image."""

from keyless.spec.furniture import HOME, ROOT, UID, User

TABLES = ("/etc/passwd", "/etc/group")


def with_user(user: User, passwd: bytes, group: bytes) -> dict[str, bytes]:
    """The image's two tables, with the user in them.

    A mount's owner joins the usual user's group, and so can use what was installed in the home folder.
    """
    users, groups = ([line.split(b":") for line in table.splitlines()] for table in (passwd, group))
    row = _row(users, user.uid, f"sandbox:x:{user.uid}:{user.gid}::{HOME}:/bin/sh")
    _row(groups, user.gid, f"sandbox:x:{user.gid}:")
    row[3:4] = [b"%d" % user.gid]
    if user.uid not in (ROOT.uid, UID):
        shared = _row(groups, UID, f"sandbox-home:x:{UID}:")
        shared[3:] = [b",".join(filter(None, [*shared[3:], row[0]]))]
    return {
        path: b"".join(b":".join(row) + b"\n" for row in rows)
        for path, rows in zip(TABLES, (users, groups), strict=True)
    }


def _row(rows: list[list[bytes]], number: int, line: str) -> list[bytes]:
    """The one with that id. If there is none, the line is added, in place of any with its name."""
    for row in rows:
        if row[2:3] == [b"%d" % number]:
            return row
    added = line.encode().split(b":")
    rows[:] = [*(row for row in rows if row[0] != added[0]), added]
    return added
