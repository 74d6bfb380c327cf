"""Text with variables in it."""

import re
from collections.abc import Callable, Mapping

_VARIABLE = re.compile(r"\$\{(\w+)(?:: -(\d+))?\}")
_TOKEN = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(\}|:?[-?+])|\$\{|\}", re.ASCII)
_MOST_DEPTH, _MOST_CHARACTERS = 20, 1024**2


def fill(template: str, variables: Mapping[str, str]) -> str:
    """${NAME} is a variable of the sandbox, and ${NAME: -20} its last 20 characters. Other text stays."""
    return _VARIABLE.sub(
        lambda match: variables[match[1]][-int(match[2] or 0) :] if match[1] in variables else match[0],
        template,
    )


def interpolate(
    text: str, variables: Mapping[str, str], on_unset: Callable[[str], None] = lambda name: None
) -> str:
    """As a shell and Compose do, with defaults and alternatives. Raises ValueError."""

    def read(position: int, depth: int, is_used: bool) -> tuple[str, int]:
        pieces, size = list[str](), 0
        while token := _TOKEN.search(text, position):
            if (size := size + sum(map(len, pieces[-2:]))) > _MOST_CHARACTERS:
                raise ValueError(f"with its variables, a value comes to over {_MOST_CHARACTERS} characters")
            pieces.append(text[position : token.start()])
            position, name, operator = token.end(), token[1] or token[2], token[3] or "}"
            if token[0] == "}" and depth:
                return "".join(pieces), position
            if token[0] == "${" or depth > _MOST_DEPTH:
                raise ValueError("write a variable as ${NAME} or ${NAME:-default}, and a dollar sign as $$")
            if not name:
                pieces.append(token[0][0])
            elif operator == "}":
                if is_used and name not in variables:
                    on_unset(name)
                pieces.append(variables.get(name, ""))
            else:
                is_set = bool(variables.get(name)) if operator[0] == ":" else name in variables
                takes_word = is_set == (operator[-1] == "+")
                word, position = read(position, depth + 1, is_used and takes_word)
                if is_used and takes_word and operator[-1] == "?":
                    raise ValueError(f"{name} is not set ({word or 'it is required'}): pass it with --env")
                pieces.append(word if takes_word else variables.get(name, ""))
        if depth:
            raise ValueError("a ${ is never closed")
        return "".join([*pieces, text[position:]]), len(text)

    return read(0, 0, True)[0]
