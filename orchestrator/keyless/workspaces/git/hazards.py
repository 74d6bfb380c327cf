"""Commits that would do harm once the host's git checks them out."""

from collections.abc import Collection

from keyless.workspaces.git.onhost import OnHost
from keyless.workspaces.git.side import State, is_id, lines
from keyless.workspaces.git.subfolder import Subfolder

type _Tips = Collection[str | None]


async def among(
    wanted: set[str | None], host: OnHost, ours: State, withheld: Collection[str]
) -> dict[str | None, str]:
    """Those commits and trees of the sandbox's, each with what it does. `withheld` are the files it has stand-ins for."""
    here, found = ours.checkout, dict[str | None, str]()
    if not (tips := wanted - {None, here.commit, here.staged}):
        return found
    top = (host.top or host.git_dir) / (host.below if isinstance(host, Subfolder) else "")
    run = [str(path.relative_to(top)) for path in await host.what_it_runs() if top in path.parents]
    names = [name for name in (*withheld, *run) if "\n" not in name]
    for name in names if await host.has(f"{tip}:{name}" for tip in tips for name in names) else ():
        known = await _versions(host, {here.commit, here.staged, *ours.refs.values()} - {None}, name)
        if name in run or here.staged not in known:
            harm = (
                f"changes {name}, which your git runs"
                if name in run
                else f"would put a stand-in over your {name}"
            )
            found |= {
                tip: harm
                for tip, each in (await _versions(host, tips, name)).items()
                if each not in known.values()
            }
    return found


async def _versions(host: OnHost, tips: _Tips, name: str) -> dict[str | None, str]:
    asked = "".join(f"{tip}:{name}\n" for tip in tips)
    found = lines(await host.git("cat-file", "--batch-check=%(objectname)", stdin=asked))
    return {tip: each for tip, each in zip(tips, found, strict=True) if is_id(each)}
