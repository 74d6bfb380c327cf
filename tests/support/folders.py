"""Folders that belong to an ordinary user, also when root runs the tests."""

import os

OWNER = os.getuid() or 4321


def give_away(folder):
    for path in (folder, *folder.rglob("*")) if os.getuid() == 0 else ():
        os.lchown(path, OWNER, OWNER)
