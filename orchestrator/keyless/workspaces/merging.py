"""Brings a sandbox's files and commits to a folder of the host's, by the three-way rules."""

import posixpath
from collections.abc import Collection
from functools import partial
from pathlib import Path

import trio

from keyless.guest.container import Container
from keyless.workspaces.git.onhost import run_by_git
from keyless.workspaces.manifest import FOLDER
from keyless.workspaces.unpacking import Unpacker
from keyless.workspaces.workspace import Workspace


async def merge(
    workspace: Workspace,
    container: Container,
    unpacker: Unpacker,
    place: str,
    name: str | None,
    known_as: str,
    spared: Collection[str] = (),
) -> dict[str, str]:
    """Returns the sandbox's listing. `known_as` is that place by the sandbox's own name for it, and nothing is
    taken as deleted under the `spared` places."""
    manifest, baseline, start = workspace.manifest, unpacker.baseline, tuple(filter(None, [name]))
    top, known_as = unpacker.folder.joinpath(*start), posixpath.normpath(known_as)
    absent = (
        {*manifest.absent, *(posixpath.join(known_as, each) for each in workspace.settings.own)}
        if baseline.merges
        else set()
    )
    listing = await container.guest.list_tree(
        place, [".git"], [posixpath.relpath(each, known_as) for each in absent]
    )
    repositories = [
        each.removesuffix(".git").rstrip("/")
        for each in listing
        if each.endswith(".git") and posixpath.basename(each) == ".git"
    ]
    stamps = manifest.stamps if baseline.merges and manifest.stamped_for == str(unpacker.folder) else {}
    changed = [
        each
        for each, stamp in listing.items()
        if stamps.get(each) != stamp and posixpath.basename(each) != ".git"
    ]
    gone, in_the_way = [], set[str]()
    if baseline.merges:
        unsure = [posixpath.relpath(each, known_as) for each in (*spared, *absent)] + [
            each or "." for each in changed if listing[each] == "!"
        ]
        prefixes = tuple("" if each == "." else f"{each}/" for each in unsure)
        in_the_way = {
            each
            for each in changed
            if (was := baseline.prints.get(each)) and (was == FOLDER) != (listing[each][0] in "d!")
        }
        gone = [
            each
            for each in {*(baseline.prints.keys() - listing.keys()), *in_the_way}
            if not f"{each}/".startswith(prefixes)
        ]
    first = {
        each
        for each in gone
        if in_the_way and not in_the_way.isdisjoint(map(str, (each, *Path(each).parents)))
    }
    touched = {""}
    for each in (*changed, *gone):
        while each not in touched:
            touched.add(each)
            each = posixpath.dirname(each)
    known = (Path(each.folder) for each in workspace.repositories.pairings)
    folders = (top / each for each in touched if listing.get(each, "d")[0] != "f")
    unpacker.guarded |= await run_by_git({*top.parents, *known, *folders})
    with workspace.progress.meter(f"copying to {top}") as unpacker.count:
        await trio.to_thread.run_sync(unpacker.delete, first)
        await unpacker.take(container.guest, place, changed, start)
        await trio.to_thread.run_sync(partial(unpacker.delete, {*gone} - first))
    for folder in repositories:
        if not any((top / folder).is_relative_to(each) for each in (*workspace.closed, *unpacker.guarded)):
            await workspace.repositories.copy_out(
                container, top / folder, posixpath.join(known_as, folder, ".git")
            )
    return listing
