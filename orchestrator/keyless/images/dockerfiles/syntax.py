"""A Dockerfile's text as instructions, and their words. No I/O."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(.+?)\s*", re.IGNORECASE)
_QUOTED = r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\""""
_WORD = re.compile(rf"(?:{_QUOTED}|\$\{{[^{{}}]*\}}|\S)+")
_FLAG = re.compile(rf"--([\w-]+)(?:=((?:{_QUOTED}|\S)*))?\s*")
_HEREDOC = re.compile(r"""\d*<<(-?)(["']?)([^<\s"']+)\2""")
_MOST_GROWTH = 32 * 1024
_NAME = re.compile(r"\w+", re.ASCII)
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|(?=\})")


class Unbuildable(ValueError):
    pass


@dataclass(frozen=True)
class Heredoc:
    name: str
    text: str
    expands: bool


@dataclass
class Instruction:
    line: int
    keyword: str
    flags: list[tuple[str, str]]
    rest: str
    heredocs: list[Heredoc] = field(default_factory=list)

    def __str__(self) -> str:
        return f"line {self.line}: {self.keyword} {self.rest[:200].encode(errors='replace').decode()}"

    @property
    def as_list(self) -> list[str] | None:
        """If it is written in JSON."""
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self.rest), list) and all(
                isinstance(each, str) for each in found
            ):
                return found
        return None

    @property
    def words(self) -> list[str]:
        """Each still has its quotes."""
        return self.as_list or _WORD.findall(self.rest)

    def flag(self, name: str) -> str:
        return dict(self.flags).get(name, "")

    def pairs(self) -> list[tuple[str, str]]:
        """Of ENV or LABEL."""
        words = _WORD.findall(self.rest)
        if len(words) > 1 and "=" not in words[0]:
            return [(words[0], self.rest.removeprefix(words[0]).strip())]
        if not all("=" in word for word in words):
            raise Unbuildable("write each as NAME=VALUE")
        return [word.partition("=")[::2] for word in words]


def instructions_in(text: str) -> Iterator[Instruction]:
    lines = text.split("\n")
    for directive in map(_DIRECTIVE.fullmatch, lines):
        if not directive:
            break
        if not re.match(
            r"check=|escape=\\|syntax=(docker\.io/)?docker/dockerfile",
            f"{directive[1].lower()}={directive[2]}",
        ):
            raise Unbuildable(f"`{directive[0].strip()}` is not supported: remove it")
    numbered = enumerate(lines, 1)
    meant = ((number, line) for number, line in numbered if line.strip()[:1] not in ("", "#"))
    for number, first in meant:
        pieces = [first]
        while pieces[-1].rstrip().endswith("\\"):
            pieces[-1:] = pieces[-1].rstrip()[:-1], next(meant, (0, ""))[1]
        keyword, rest, *_ = [*"".join(pieces).strip().split(None, 1), "", ""]
        flags, position = [], 0
        while flag := _FLAG.match(rest, position):
            flags.append((flag[1].lower(), flag[2] or ""))
            position = flag.end()
        instruction = Instruction(number, keyword.upper(), flags, rest[position:])
        if instruction.keyword in ("RUN", "COPY", "ADD") and not instruction.as_list:
            openings = filter(None, map(_HEREDOC.fullmatch, instruction.words))
            instruction.heredocs = [_heredoc(opening, numbered, number) for opening in openings]
        yield instruction


def _heredoc(opening: re.Match[str], numbered: Iterator[tuple[int, str]], start: int) -> Heredoc:
    lines: list[str] = []
    for _, raw in numbered:
        if (line := raw.lstrip("\t" * len(opening[1]))) == opening[3]:
            return Heredoc(opening[3], "".join(lines), expands=not opening[2])
        lines.append(f"{line}\n")
    raise Unbuildable(f"line {start}: no line ends the here-document {opening[3]}")


def expand(text: str, variables: Mapping[str, str], *, is_heredoc: bool = False) -> str:
    """As a shell would one word. In a here-document, quotes are only text."""
    try:
        return _Expansion(text, variables).until("", escapes="$\\" if is_heredoc else None)
    except RecursionError:
        raise Unbuildable("its variables are nested too deeply") from None


@dataclass
class _Expansion:
    text: str
    variables: Mapping[str, str]
    position: int = 0
    room: int = _MOST_GROWTH

    def until(self, end: str, escapes: str | None = None) -> str:
        """With `escapes`, a backslash is special before those alone, and quotes are not."""
        pieces = []
        while (character := self._take()) != end:
            if not character:
                raise Unbuildable(f"a closing {end} is missing")
            if character == "$":
                pieces.append(self._variable())
                self.room -= len(pieces[-1])
                if self.room < 0:
                    raise Unbuildable(f"its variables come to over the limit of {_MOST_GROWTH} characters")
            elif character == "\\" and (
                escapes is None or self.text[self.position : self.position + 1] in escapes
            ):
                pieces.append(self._take())
            elif character == '"' and escapes is None:
                pieces.append(self.until('"', '"$\\'))
            elif character == "'" and escapes is None:
                if (close := self.text.find("'", self.position)) < 0:
                    raise Unbuildable("a closing ' is missing")
                pieces.append(self.text[self.position : close])
                self.position = close + 1
            else:
                pieces.append(character)
        return "".join(pieces)

    def _take(self) -> str:
        self.position += 1
        return self.text[self.position - 1 : self.position]

    def _match(self, pattern: re.Pattern[str]) -> str | None:
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found[0] if found else None

    def _variable(self) -> str:
        if not self.text.startswith("{", self.position):
            return self.variables.get(name, "") if (name := self._match(_NAME)) else "$"
        self.position += 1
        if not (name := self._match(_NAME)) or (operator := self._match(_OPERATOR)) is None:
            raise Unbuildable("only -, +, ?, # and % are supported within ${...}")
        word, value = self.until("}"), self.variables.get(name, "")
        is_set, cuts = bool(value) if ":" in operator else name in self.variables, range(len(value) + 1)
        match operator.lstrip(":"):
            case "-":
                return value if is_set else word
            case "+":
                return word * is_set
            case "?" if not is_set:
                raise Unbuildable(f"{name} is not set. {word}")
            case "#" | "##":
                rests = [value[cut:] for cut in cuts if fnmatchcase(value[:cut], word)]
            case "%" | "%%":
                rests = [value[:cut] for cut in cuts if fnmatchcase(value[cut:], word)]
            case _:
                return value
        return (max if len(operator) == 1 else min)(rests, key=len, default=value)
