"""Makes the git directory that a sandbox starts with."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from keyless.workspaces.git import configs
from keyless.workspaces.git.onhost import OnHost
from keyless.workspaces.git.side import OPERATIONS, State
from keyless.workspaces.git.subfolder import Subfolder
from keyless_gateway import Redactor

_OWN_FILES = (
    "index",
    "info/sparse-checkout",
    *OPERATIONS,
    "MERGE_AUTOSTASH",
    "MERGE_MSG",
    "MERGE_MODE",
    "REBASE_HEAD",
    "ORIG_HEAD",
    "sequencer",
)
_WILDCARD = re.compile(r"[\\*?\[ ]")
_SHARED_FILES = ("shallow", "info/exclude", "info/attributes")


async def seed(
    host: OnHost,
    state: State,
    folder: Path,
    own_settings: Mapping[str, str],
    withheld: Collection[str],
    redactor: Redactor,
    warn: Callable[[str], None],
) -> None:
    """All but its objects. The `withheld` paths are hidden or masked, which its git must not commit."""

    def write(name: str, content: bytes) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("ab") as file:
            file.write(redactor.content(content))

    settings, is_part = await host.settings(), isinstance(host, Subfolder)
    kept, stripped = configs.for_a_sandbox(settings)
    if is_part:  # its commits are not the remote's
        kept = [
            pair
            for pair in kept
            if pair[0].startswith(("user.", "core.", "extensions.object")) and "sparse" not in pair[0]
        ]
    for key in () if is_part else stripped:
        warn(
            f"the credentials in {key} of {host} stay out: broker them with --secret NAME=HOST, and git uses that"
        )
    for name in ("refs/heads", "refs/tags", "objects/pack", "objects/info"):
        (folder / name).mkdir(parents=True)
    checkout = state.checkout
    write("config", os.fsencode(configs.written([*kept, *own_settings.items()])))
    write("HEAD", os.fsencode(f"ref: {checkout.branch}\n" if checkout.branch else f"{checkout.commit}\n"))
    write("packed-refs", os.fsencode("".join(f"{found} {name}\n" for name, found in state.refs.items())))
    sources = [
        (host.common, _SHARED_FILES),
        (host.git_dir, _OWN_FILES),
        (host.common, ["refs/remotes/origin/HEAD"]),
    ]
    sources.append((host.git_dir, [path.name for path in host.git_dir.glob("sharedindex.*")]))
    for source, name in () if is_part else ((source, name) for source, names in sources for name in names):
        for path in (source / name).glob("*") if (source / name).is_dir() else [source / name]:
            if path.is_file():
                write(str(path.relative_to(source)), path.read_bytes())
                shutil.copystat(
                    path, folder / path.relative_to(source)
                )  # git judges an index's entries by its time
    for ignores in _ignore_files(host, dict(settings)):
        with suppress(OSError):
            write("info/exclude", b"\n" + ignores.read_bytes())
    index = str(folder / "index")
    if is_part:
        await host.git(
            "-c",
            "core.splitIndex=false",
            "read-tree",
            checkout.staged or await host.tree_of(checkout.commit),
            index=index,
        )
    write(
        "info/exclude",
        os.fsencode(
            "".join(f"\n/{_WILDCARD.sub(r'\\\g<0>', name)}\n" for name in withheld if "\n" not in name)
        ),
    )
    if withheld and host.top:
        names, tracked = set(withheld), (await host.git("ls-files", "-z", index=index)).split("\0")
        folders = tuple(f"{name}/" for name in names if (host.top / name).is_dir() or is_part)
        still = "".join(f"{name}\0" for name in tracked if name in names or name.startswith(folders))
        await host.git(
            "-c",
            "core.splitIndex=false",
            "update-index",
            "-z",
            "--skip-worktree",
            "--stdin",
            stdin=still,
            index=index,
        )


def _ignore_files(host: OnHost, settings: Mapping[str, str]) -> list[Path]:
    """Those that the sandbox cannot see. Patterns that are anchored above a subfolder match nothing in it."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    files = [Path(os.path.expanduser(settings.get("core.excludesfile", usual)))]  # noqa: PTH111
    if isinstance(host, Subfolder) and host.top:
        files += [
            host.common / "info/exclude",
            *(host.top / each / ".gitignore" for each in Path(host.below).parents),
        ]
    return files
