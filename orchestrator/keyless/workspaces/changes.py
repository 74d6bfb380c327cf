"""What a run changed, for its last line and for `keyless diff`."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from keyless.host.text import counted

_RUNS_UNASKED = re.compile(
    r"""(?:^|/)(?:
        \.envrc | \.?mise(\.local)?\.toml | \.tool-versions | \.dir-locals\.el | \.exrc | \.nvim\.lua | \.lazy\.lua
      | \.vscode/(tasks|settings|launch|mcp)\.json | [^/]+\.code-workspace
      | \.(idea|zed|devcontainer)/.+ | \.devcontainer\.json
      | \.(claude|codex|gemini|cursor|opencode)/.+ | \.mcp\.json | opencode\.jsonc?
      | (CLAUDE|AGENTS|GEMINI)(\.local)?\.md | \.cursorrules
      | \.(husky|githooks)/.+ | \.pre-commit-config\.ya?ml | \.?lefthook(-local)?\.ya?ml | \.github/workflows/.+
      | \.git(attributes|modules|ignore) | \.lfsconfig | \.npmrc | \.yarnrc(\.yml)? | \.pnpmfile\.cjs
      | \.cargo/config(\.toml)? | [^/]+\.pth | (site|user)customize\.py
    )\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_IN_PACKAGES = re.compile(r"(?:^|/)(?:node_modules|\.\w+_cache|\.venv)/(?!.*\.pth\Z)")
_MOST_NAMED = 10


@dataclass
class Changes:
    format: int = 1
    files: dict[str, str] = field(default_factory=dict)  # each is added, changed or deleted
    commits: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(
        self, start: str, before: Mapping[str, str], after: Mapping[str, str], covered: Collection[str] = ()
    ) -> None:
        """From two listings of the folder at `start`."""
        names = {name for name, _ in before.items() ^ after.items()} if before != after else ()
        for name in sorted(names):
            was, now = (listing.get(name, "d")[0] != "d" for listing in (before, after))
            if (was or now) and "/.git/" not in f"/{name}/" and name not in covered:
                self.files[(start + name).rstrip("/")] = (
                    "changed" if was and now else "added" if now else "deleted"
                )

    def run_unasked(self) -> list[str]:
        return [
            name
            for name, how in self.files.items()
            if how != "deleted" and _RUNS_UNASKED.search(name) and not _IN_PACKAGES.search(name)
        ]

    def as_data(self, most: int | None) -> dict[str, Any]:
        risky = set(self.run_unasked())
        names = sorted(self.files, key=lambda name: name not in risky)
        return {
            "files": [
                {"file": name, "change": self.files[name], "review": name in risky} for name in names[:most]
            ],
            "commits": [{"commit": each} for each in self.commits[:most]],
        }

    def summary(self, run: str) -> Iterator[str]:
        if self.files or self.commits:
            counts = [
                f"{count} {how}"
                for how in ("added", "changed", "deleted")
                if (count := [*self.files.values()].count(how))
            ]
            parts = [f"{counted(len(self.files), 'file')} ({', '.join(counts)})"] * bool(counts)
            parts += [counted(len(self.commits), "commit")] * bool(self.commits)
            yield f"changed  {' and '.join(parts)}: keyless diff {run}"
        if risky := self.run_unasked():
            more = f" and {len(risky) - _MOST_NAMED} more" * (len(risky) > _MOST_NAMED)
            yield f"review   {', '.join(risky[:_MOST_NAMED])}{more}: tools run or obey these unasked"
