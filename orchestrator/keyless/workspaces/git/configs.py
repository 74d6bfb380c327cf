"""The git settings that may cross, in either direction. None of them names a program or holds a credential."""

import re
from collections.abc import Iterable, Iterator

_INTO_A_SANDBOX = re.compile(
    r"""user\.(name|email) | init\.defaultbranch | pull\.(rebase|ff) | push\.(default|autosetupremote)
    | core\.(repositoryformatversion|filemode|ignorecase|symlinks|precomposeunicode|autocrlf|eol|sparsecheckout(cone)?)
    | extensions\.(objectformat|partialclone) | index\.sparse | lfs\.url
    | remote\..+\.(url|pushurl|fetch|promisor|partialclonefilter) | remote\.pushdefault
    | branch\..+\.(remote|pushremote|merge|rebase) | submodule\.(.+\.(url|active)|active)""",
    re.VERBOSE,
)
_CREDENTIALS_IN_A_URL = re.compile(
    r"(?<=://)[^/@]*:[^/]*@|(?:(?<=https://)|(?<=http://))[^/]*@|(?<=[^?])\?.*"
)

_WORD, _URL = r"[\w.+-]+", r"(https?://|ssh://|git://|\w[\w.-]*@|\.{0,2}/)\w[\w.:@/~+%-]*"
_HARMLESS = {
    "core": "(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|precomposeunicode"
    f"|autocrlf|eol) = {_WORD}",
    "extensions": rf"(objectformat|refstorage|partialclone) = {_WORD}",
    "user": r"(name|email) = [\w .@+'-]+",
    "lfs": rf"repositoryformatversion = {_WORD}",
    "remote": rf"(url|pushurl) = {_URL}|fetch = [\w.+*/:-]+|(promisor|partialclonefilter) = [\w:=]+",
    "branch": rf"remote = \w{_WORD}|merge = refs/[\w./+-]+",
    "submodule": rf"url = {_URL}|active = {_WORD}",
}
_SECTION = re.compile(r'\[(\w+)(?: "[\w./+@-]+")?\]')


def for_a_sandbox(settings: Iterable[tuple[str, str]]) -> tuple[list[tuple[str, str]], list[str]]:
    """Those that it gets, and the names of those that had credentials taken out."""
    kept = [(key, value) for key, value in settings if _INTO_A_SANDBOX.fullmatch(key)]
    clean = [(_without_credentials(key), _without_credentials(value)) for key, value in kept]
    return clean, [after[0] for before, after in zip(kept, clean, strict=True) if before != after]


def _without_credentials(text: str) -> str:
    return _CREDENTIALS_IN_A_URL.sub("", text) if "://" in text else text


def written(settings: Iterable[tuple[str, str]]) -> str:
    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n") + '"'

    text, last = "", None
    for key, value in settings:
        (section, _, rest), name = key.partition("."), key.rpartition(".")[2]
        head = f"[{section} {quoted(rest.rpartition('.')[0])}]" if "." in rest else f"[{section}]"
        text += (
            f"{head}\n" * (head != last)
            + f"\t{name} = {value if re.fullmatch(r'[\w./:@+*-]+', value) else quoted(value)}\n"
        )
        last = head
    return text


def harmless_lines(config: str, sections: Iterable[str] = _HARMLESS) -> Iterator[str]:
    """Of a config that a sandbox wrote. Each is so plain that git can read it in only one way."""
    allowed = None
    for line in config.split("\n"):
        if line.lstrip().startswith("["):
            section = _SECTION.fullmatch(line)
            allowed = _HARMLESS[section[1]] if section and section[1] in sections else None
            if allowed:
                yield line
        elif allowed and re.fullmatch(rf"[\t ]*(?:{allowed})", line, re.IGNORECASE):
            yield line
