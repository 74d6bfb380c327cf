"""Runs in a throwaway container that shares the sandbox's process namespace, and signals one command.

Root without capabilities cannot signal the sandbox's user, and nothing new starts in a sandbox whose
process limit is reached. This container has CAP_KILL and limits of its own.
"""

import os
import sys
import time

EVERYONE = 0  # as a leader: all but the init, the keeper and this program

_TERM, _KILL, _STOP = 15, 9, 19
_GRACE_SECONDS = 1.0


def family(leader: int, known: set[int]) -> set[int]:
    """The live processes of the leader's session, those already known, and all their descendants."""
    parents, members = {}, set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):  # noqa: PTH208
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:  # noqa: PTH123
                state, parent, _, session = stat.read().rpartition(b")")[2].split()[:4]
        except (OSError, ValueError):
            continue
        if state != b"Z":
            parents[pid] = int(parent)
            everyone = leader == EVERYONE and pid not in (1, int(sys.argv[3]), os.getpid())
            if everyone or (leader and int(session) == leader) or pid in known:
                members.add(pid)
    while children := {pid for pid, parent in parents.items() if parent in members} - members:
        members |= children
    return members


def send(targets: set[int], number: int) -> None:
    for target in targets:
        try:  # noqa: SIM105
            os.kill(target, number)
        except ProcessLookupError:
            pass


def end(leader: int) -> None:
    members = family(leader, set())
    send(members, _TERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while (members := family(leader, members)) and time.monotonic() < deadline:
        time.sleep(0.02)
    while members:
        # Signalling the group is atomic, which no loop over a fork bomb's processes is.
        group = {-leader} if leader else set()
        send(group | members, _STOP)
        send(group | family(leader, members), _KILL)
        time.sleep(0.01)
        members = family(leader, members)


if __name__ == "__main__":
    if sys.argv[2] == "end":
        end(int(sys.argv[1]))
    else:
        send({-int(sys.argv[1])}, int(sys.argv[2]))
