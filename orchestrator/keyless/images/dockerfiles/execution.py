"""Carries out a Dockerfile's instructions. Each RUN gives an image that is named for all that led to it."""

import posixpath
import re
import shlex
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

import trio

from keyless.backends import names
from keyless.backends.seam import DEFAULT_DISK_BYTES, Image, ImageStore, Workbench
from keyless.host.files import locked
from keyless.host.text import size
from keyless.images import steps
from keyless.images.base import image_id
from keyless.images.dockerfiles import trees
from keyless.images.dockerfiles.context import Context
from keyless.images.dockerfiles.copying import Copy
from keyless.images.dockerfiles.stages import Dockerfile, Stage, blaming, mounts_of
from keyless.images.dockerfiles.syntax import Instruction, Unbuildable, expand
from keyless.images.dockerfiles.trees import Source, Tree
from keyless.images.steps import Build
from keyless.spec.command import USUAL_PATH, Command
from keyless.spec.errors import BuildError

_DOWNLOAD = 'curl -fsSL -o /download "$1" && chmod 600 /download && { [ -z "$2" ] || echo "$2  /download" | sha256sum -c; }'
_ASIDE = ".keyless-aside"


@dataclass
class _State:
    """A stage so far."""

    image: Image  # the last that was made, with the settings that have come since
    key: str
    shell: Sequence[str] = ("/bin/sh", "-c")
    arguments: Mapping[str, str] = field(default_factory=dict)
    copies: Sequence[tuple[Instruction, Copy]] = ()  # they wait for the next container
    has_own_cmd: bool = False

    @property
    def variables(self) -> dict[str, str]:
        return {**self.arguments, **self.image.env}

    def whole(self, path: str) -> str:
        joined = posixpath.join(self.image.workdir or "/", path)
        return f"/{trees.clean(joined)}" + "/" * (posixpath.basename(joined) in ("", ".", ".."))


@dataclass
class Execution:
    dockerfile: Dockerfile
    context: Context
    store: ImageStore
    build: Build
    images: Mapping[str, Image]  # by the Dockerfile's names for them
    default: Callable[[], Awaitable[str]]  # an image that can download
    locks: Path
    is_fresh: bool
    _stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    _states: dict[Stage | str, _State] = field(default_factory=dict)
    _trees: dict[str, Tree] = field(default_factory=dict)

    async def run(self) -> None:
        try:
            async with self._stack:
                for name, image in self.images.items():
                    self._states[name] = _State(
                        replace(image, env={"PATH": USUAL_PATH, **image.env}), image.id
                    )
                for stage in self.dockerfile.stages:
                    state = self._states[stage] = replace(self._states[stage.base], has_own_cmd=False)
                    for instruction in stage.instructions:
                        with blaming(instruction):
                            await self._apply(instruction, stage, state)
                image = replace(state.image, labels={**state.image.labels, **self.build.labels})
                async with self.store.workbench(image) as bench:
                    await self._copy(state, bench)
                    await bench.commit(self.build.reference)
        except Unbuildable as error:
            raise BuildError(f"cannot build {self.dockerfile.path}: {error}") from None

    async def _apply(self, instruction: Instruction, stage: Stage, state: _State) -> None:
        image, variables = state.image, state.variables
        match instruction.keyword:
            case "RUN":
                await self._run(instruction, stage, state)
            case "COPY" | "ADD":
                await self._add(instruction, stage, state)
            case "ARG":
                for name, has_default, default in (word.partition("=") for word in instruction.words):
                    value = (
                        expand(default, state.variables)
                        if has_default and name not in self.dockerfile.given
                        else self.dockerfile.arguments.get(name)
                    )
                    state.arguments = {**state.arguments, **({} if value is None else {name: value})}
            case "ENV" | "LABEL":
                pairs = {
                    expand(name, variables): expand(value, variables) for name, value in instruction.pairs()
                }
                is_env = instruction.keyword == "ENV"
                state.image = (
                    replace(image, env={**image.env, **pairs})
                    if is_env
                    else replace(image, labels={**image.labels, **pairs})
                )
            case "USER":
                state.image = replace(image, user=expand(instruction.rest, variables))
            case "WORKDIR":
                state.image = replace(
                    image, workdir=posixpath.normpath(state.whole(expand(instruction.rest, variables)))
                )
                await self._queue(instruction, state, Copy([], f"{state.image.workdir}/", image.user))
            case "SHELL":
                state.shell = instruction.words
            case "CMD":
                state.image, state.has_own_cmd = replace(image, cmd=_argv(instruction, state)), True
            case "ENTRYPOINT":
                state.image = replace(
                    image, entrypoint=_argv(instruction, state), cmd=image.cmd if state.has_own_cmd else ()
                )

    async def _add(self, instruction: Instruction, stage: Stage, state: _State) -> None:
        variables, sources, heredocs = state.variables, list[Source](), iter(instruction.heredocs)
        *patterns, target = (expand(word, variables) for word in instruction.words)
        for pattern in patterns:
            if pattern.startswith("<<") and (heredoc := next(heredocs, None)):
                text = expand(heredoc.text, variables, is_heredoc=True) if heredoc.expands else heredoc.text
                sources.append(trees.of_text(heredoc.name, text))
            elif instruction.keyword == "ADD" and re.match("https?://", pattern):
                sources.append(
                    await self._download(
                        instruction, pattern, expand(instruction.flag("checksum"), variables)
                    )
                )
            else:
                found = await (await self._tree(stage.sources.get(instruction.flag("from")))).matching(
                    pattern
                )
                sources += (
                    await trio.to_thread.run_sync(list, map(Source.unpacked, found))
                    if instruction.keyword == "ADD"
                    else found
                )
        owner, mode = (expand(instruction.flag(name), variables) for name in ("chown", "chmod"))
        if not re.fullmatch("[0-7]{0,4}", mode):
            raise Unbuildable(f"{mode} is not an octal mode")
        if sources:
            await self._queue(
                instruction, state, Copy(sources, state.whole(target), owner, int(mode, 8) if mode else None)
            )

    async def _queue(self, instruction: Instruction, state: _State, copy: Copy) -> None:
        for volume in state.image.volumes if copy.sources else ():
            if f"{copy.target}/".startswith(f"{volume.rstrip('/')}/"):
                raise Unbuildable(
                    f"{volume} is a VOLUME of the base image, so nothing that is put there would stay"
                )
        state.key, state.copies = await _key(state.key, copy), [*state.copies, (instruction, copy)]

    async def _copy(self, state: _State, bench: Workbench) -> None:
        for instruction, copy in state.copies:
            with blaming(instruction):
                await copy.apply(bench)

    async def _run(self, instruction: Instruction, stage: Stage, state: _State) -> None:
        image, volumes, bound, before, after = state.image, dict[str, str](), list[Copy](), "", ""
        argv, files = _argv(instruction, state), {}
        if [each.text[:2] for each in instruction.heredocs] == ["#!"] and len(instruction.words) == 1:
            files = {f"{steps.LENT}/script": (script := instruction.heredocs[0].text).encode()}
            argv = [*script[2:].partition("\n")[0].strip().split(None, 1), *files]
        key = names.digest(
            [state.key, argv, state.variables, image.user, image.workdir, instruction.flags, repr(files)]
        )
        for mount in mounts_of(instruction, state.variables):
            target = posixpath.normpath(state.whole(mount["target"]))
            place, volumes[target] = shlex.quote(target), ""
            if mount["type"] == "bind":
                found = await (await self._tree(stage.sources.get(mount.get("from", "")))).matching(
                    mount.get("source", ".")
                )
                if len(found) == 1 and not found[0].is_folder:
                    del volumes[target]
                    before += f"[ ! -e {place} ] || mv {place} {place}{_ASIDE}\n"
                    before += f"mv {place}.keyless {place}\n"
                    after += f"rm -f {place}; [ ! -e {place}{_ASIDE} ] || mv {place}{_ASIDE} {place}\n"
                    target += ".keyless"
                bound.append(Copy(found, target))
                key = await _key(key, bound[-1])
            elif mount["type"] == "cache":  # no other Dockerfile shares it
                volumes[target] = names.cache_volume(
                    str(self.dockerfile.path.absolute()), mount.get("id", target)
                )
                key = names.digest([key, volumes[target]])
                owner, mode = f"{mount.get('uid', 0)}:{mount.get('gid', 0)}", mount.get("mode", "755")
                before += f"chown {shlex.quote(owner)} {place}; chmod {shlex.quote(mode)} {place}\n"
            else:
                before += f"chmod 1777 {place}\n"
        command = Command(argv, image.user, image.workdir, state.variables)

        async def work(bench: Workbench) -> None:
            for copy in bound:
                await copy.apply(bench)
            await self.build.run(
                bench, f"{self.dockerfile.path} ({instruction})", command, files, before, after
            )

        await self._advance(state, key, work, volumes, is_online=instruction.flag("network") != "none")

    async def _advance(
        self,
        state: _State,
        key: str,
        work: Callable[[Workbench], Awaitable[None]] | None = None,
        volumes: Mapping[str, str] = {},
        *,
        is_online: bool = False,
    ) -> None:
        if state.copies and volumes:  # which would hide what is copied to their places
            await self._advance(state, state.key)
        image = replace(state.image, user="0", workdir="/", labels=self.build.labels)
        reference = names.reference("step", [key, image.id, image.env])  # all that it keeps
        async with locked(self.locks / names.digest(reference)):
            if self.is_fresh or not (made := await image_id(self.store, reference)):
                async with self.build.workbench(image, volumes, is_online=is_online) as bench:
                    await self._copy(state, bench)
                    if work:
                        await work(bench)
                    made = await bench.commit(reference)
        state.image, state.key, state.copies = replace(state.image, id=made), made, ()

    async def _download(self, instruction: Instruction, url: str, checksum: str) -> Source:
        async def work(bench: Workbench) -> None:
            command = Command(["/bin/sh", "-c", _DOWNLOAD, "-", url, checksum.removeprefix("sha256:")])
            await self.build.run(bench, f"{self.dockerfile.path} ({instruction})", command)

        image = await self.store.find(await self.default())
        assert image
        state = self._states[url] = _State(image, image.id)
        await self._advance(state, names.digest([image.id, url, checksum]), work, is_online=True)
        (source,) = await (await self._tree(url)).matching("download")
        return replace(source, name=posixpath.basename(unquote(urlsplit(url).path)) or "download")

    def _spool(self) -> IO[bytes]:
        return self._stack.enter_context(tempfile.TemporaryFile())

    async def _tree(self, source: Stage | str | None) -> Tree:
        """With no source, the context's."""

        async def fetch(path: str) -> IO[bytes] | None:
            file = self._spool()
            async with self.store.workbench(replace(state.image, user="0", workdir="/")) as bench:
                return file if await bench.get(path, file) else None

        if source is None:
            if "" not in self._trees:
                await trio.to_thread.run_sync(self.context.pack, file := self._spool())
                self._trees[""] = Tree(await trio.to_thread.run_sync(trees.items_in, file))
            return self._trees[""]
        if (state := self._states[source]).copies:
            await self._advance(state, state.key)
        return self._trees.setdefault(state.image.id, Tree(fetch=fetch))


async def _key(earlier: str, copy: Copy) -> str:
    sizes = {id(item): item.entry.size for source in copy.sources for item in source.items.values()}
    if sum(sizes.values()) > DEFAULT_DISK_BYTES:
        raise Unbuildable(f"its files are over the limit of {size(DEFAULT_DISK_BYTES)}")
    digests = await trio.to_thread.run_sync(list, map(Source.digest, copy.sources))
    return names.digest([earlier, digests, copy.target, copy.owner, copy.mode])


def _argv(instruction: Instruction, state: _State) -> list[str]:
    if (listed := instruction.as_list) is not None:
        return listed
    heredocs = instruction.heredocs
    if heredocs and len(instruction.words) == 1:
        return [*state.shell, heredocs[0].text]
    return [*state.shell, instruction.rest + "".join(f"\n{each.text}{each.name}" for each in heredocs)]
