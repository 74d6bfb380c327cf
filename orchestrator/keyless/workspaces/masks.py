"""Which files hold credentials, and what a sandbox sees in their place. No I/O."""

import hmac
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from keyless_gateway import could_be_a_key, well_known_prefix

MOST_BYTES = 16 * 1024**2

_CREDENTIAL_FILE = re.compile(
    r"""(?:^|/)(?:
        \.env([._-][^/]*)? | [^/]+\.env | \.envrc(\.\w+)? | \.dev\.vars | \.flaskenv
      | \.npmrc | \.yarnrc(\.yml)? | [._]netrc | \.pypirc | pip\.conf | \.git-credentials | \.pgpass | \.my\.cnf
      | id_(rsa|dsa|ecdsa|ed25519)[^/.]* | [^/]+\.(pem|key|p8|ppk|p12|pfx|jks|keystore)
      | \.?credentials(\.(json|toml|ya?ml|ini|csv))?
      | [^/]*(credentials|service.?account|client_secret|adminsdk|accesskeys)[^/]*\.(json|csv)
      | [^/]+-[0-9a-f]{12}\.json | (auth|token|local\.settings|settings\.local|\.?mcp)\.json
      | \.?secrets?(\.[\w.]*(json|toml|ya?ml))?
      | [^/]*kubeconfig[^/]* | \.kube/config | \.aws/config | \.docker/config\.json | \.s3cfg | \.boto | \.vault-token
      | [^/]+\.(tfvars(\.json)?|tfstate(\.backup)?) | \.terraformrc
    )\Z""",
    re.VERBOSE | re.IGNORECASE,
)
# Most names fail this at once, which matters where there are 200,000.
_HINT = re.compile(
    r"env|rc|vars|conf|cred|pass|cnf|id_|key|pem|\.p[8p1f]|jks|json|secret|boto|s3cfg|token|tfstate",
    re.IGNORECASE,
)
_PACKAGES = re.compile(r"(?:^|/)(?:node_modules|site-packages)/")
_SOURCE_CODE = re.compile(r"\.(py|[cm]?[jt]sx?|go|rs|rb|md)\Z")

_PRIVATE_KEY = re.compile(
    r"(?<=PRIVATE KEY-----)[^-]+(?:-(?!----)[^-]*)*|(?<=^Private-Lines: )[\w+/=\s]+", re.MULTILINE
)
_VALUE = r"""(?:"(?P<double>(?:[^"\\]|\\.)*)"|'(?P<single>[^']*)'|(?P<bare>[^\s"'{\[](?:[^\r\n#]|(?<! )#)*?)(?=\s*$| +#))"""
_SETTING = re.compile(
    rf"""(?<![\w.-])(?P<name>[A-Za-z_][\w.-]{{0,80}})["']?[ \t]*(?:=|:(?!//))[ \t]*{_VALUE}""", re.MULTILINE
)
# As in a connection string, a query, or a line that sets several.
_WITHIN_A_VALUE = re.compile(
    r"""(?<=[\s;&?"'=])(?P<name>[A-Za-z_][\w.-]{0,80})=(?:"(?P<double>[^"\n]+)"|'(?P<single>[^'\n]+)'|(?P<bare>[^\s;&"']+))"""
)
_IN_A_URL = re.compile(r"(?<=://)[^/\s:@]*:(?P<bare>[^/\s]+)@")
_BY_FORMAT = {
    "netrc": re.compile(r"(?:password|account)\s+(?P<bare>\S+)"),
    "pgpass": re.compile(r"^(?:[^:\n]*:){4}(?P<bare>[^\r\n]+)", re.MULTILINE),
}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_NAME = re.compile(
    r"(key|token|secret|pass(word|wd|phrase)?|pwd|auth|authorization|credentials?|salt|pepper|cookie)s?$|^(pat|pin|pw)$"
)
_SECRET_WORDS = {"password", "passwd", "pass", "pwd", "secret", "token", "key"}  # as in DB_PASSWORD_PROD
_ABOUT_A_SECRET = re.compile(
    r"ur[il]|endpoint|host|port|ttl|exp\w*|lifetime|timeout|in|seconds|minutes|hours|days|ms|age|length|size|limit|count"
    r"|rounds|header|prefix|type|alg\w*|issuer|audience|scopes?|region|provider|backend|mode|format|version|enabled"
)
_PLAIN_NAME = re.compile(
    r"public|publishable|sha|hash|commit|revision|digest|uuid|id$|arn|bucket|model|image|path|file|dir$|name$|certificate",
    re.IGNORECASE,
)
_PLAIN_VALUE = re.compile(
    r"true|false|yes|no|on|off|null|none|\d{1,3}|\$\{?\w+\}?|\$\(.*|[.~]?/[a-z][a-z0-9_./-]*|<.*>",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"[\w+~-][\w+/~=.-]{15,}", re.ASCII)
_PLAINLY_SECRET = [
    re.compile(r"(?<=PRIVATE KEY-----)(?P<pem>[\w+/=\s]{64,})"),
    re.compile(r"://[^/\s:@]{0,200}:(?P<password>[^/\s$<{][^/\s]{0,200})(?=@)"),
    re.compile(
        r"""(?i:key|token|secret|passw(?:or)?d|pwd)\w{0,40}["']?[ ]?[=:][ ]?["']?(?=[^\s"']{0,200}\d)"""
        r"""(?P<value>(?![$<{])[^\s"'`()\[\],;]{8,}+)(?![(\[])"""
    ),
    re.compile(r"(?P<word>[\w.-]{20,})"),
]
_IN_ARGUMENTS = re.compile(
    r"--(?:[a-z]+-)?(?:password|pass|token|secret|key|auth)[ =](?P<named>[^-\s]\S*)"
    r"|(?<!\S)(?:-u|--user)[ =]?[^\s:]+:(?P<pair>\S+)|(?<!\S)-p(?P<joined>(?=\S*[A-Z\d])\S{4,})"
)
_NO_SECRET = re.compile(
    r"(?i:(dev|test|pass|password|secret|example|changeme|postgres|mysql|root|admin|none|local)\d{0,3})|\d{0,6}"
    r"|\$\{\w+\}.*|\$[A-Z_][A-Z0-9_]*|\$\(.*"
)
STAND_IN = "masked-by-keyless"


def is_credential_file(name: str) -> bool:
    return bool(
        _HINT.search(name, name.rfind("/") + 1)
        and _CREDENTIAL_FILE.search(name)
        and not (_PACKAGES.search(name) or _SOURCE_CODE.search(name))
    )


@dataclass
class Masker:
    """A value has the same stand-in wherever it stands, so that a password and its URL still agree."""

    placeholders: Collection[str]
    salt: bytes = b""  # with one, that holds from one start to the next, and a kept database still opens
    _stand_ins: dict[str, str] = field(default_factory=dict)

    def mask(self, name: str, content: bytes, committed: bytes) -> tuple[bytes, list[str]]:
        """With the names of what was masked. What is committed is no secret from a sandbox that has the history."""
        if content.replace(b"\r\n", b"\n") == committed.replace(b"\r\n", b"\n"):
            return content, []
        if b"\0" in content or len(content) > MOST_BYTES:
            return f"{STAND_IN}\n".encode(), ["all of it"]
        text, known = content.decode("latin-1"), committed.decode("latin-1")
        spans = [
            (start, end, label)
            for start, end, label in sorted(_secrets_in(name, text), key=lambda span: (span[0], -span[1]))
            if (value := text[start:end]).strip()
            and value not in known
            and STAND_IN not in value
            and not any(each in value and len(value) < len(each) + 16 for each in self.placeholders)
        ]
        pieces, position, labels = [], 0, dict[str, None]()
        for start, end, label in spans:
            if start >= position:
                pieces += [text[position:start], self._stand_in(text[start:end])]
                position, labels[label] = end, None
        return "".join([*pieces, text[position:]]).encode("latin-1"), list(labels)

    def mask_keys(self, content: bytes) -> bytes:
        """In a file that is mostly prose or code, only what is plainly a key or a password."""

        def stand_in(match: re.Match[str]) -> str:
            kind = match.lastgroup or ""
            word, prefix = match[kind].encode("latin-1"), well_known_prefix(match[kind].encode("latin-1"))
            is_key = kind != "word" or (prefix and could_be_a_key(word[len(prefix) :]))
            return (
                match[0].removesuffix(match[kind]) + STAND_IN
                if is_key and match[kind] not in self.placeholders
                else match[0]
            )

        if b"\0" in content:
            return content
        text = content.decode("latin-1")
        for pattern in _PLAINLY_SECRET:
            text = pattern.sub(stand_in, text)
        return text.encode("latin-1")

    def _stand_in(self, value: str) -> str:
        number = int.from_bytes(hmac.digest(self.salt, value.encode(), "sha256")) % 10**9 if self.salt else 0
        return self._stand_ins.setdefault(value, f"{STAND_IN}-{number or len(self._stand_ins) + 1}")


def holds_a_secret(setting: str) -> bool:
    """Of one variable, argument or command. A test database's usual password is none."""
    values = [setting[start:end] for start, end, _ in _secrets_in("", setting)]
    values += [each[each.lastgroup or ""].strip("\"'") for each in _IN_ARGUMENTS.finditer(setting)]
    return not all(map(_NO_SECRET.fullmatch, values))


def _secrets_in(name: str, text: str) -> list[tuple[int, int, str]]:
    found = [(*each.span(), "a private key") for each in _PRIVATE_KEY.finditer(text)]
    if "-----BEGIN" in text and name.endswith((".pem", ".key", ".p8")):
        return found
    patterns = [_IN_A_URL, *(pattern for ending, pattern in _BY_FORMAT.items() if name.endswith(ending))]
    found += [
        (*each.span("bare"), "a password")
        for pattern in patterns
        for each in pattern.finditer(text)
        if not each["bare"].startswith("$")
    ]
    plain: list[tuple[int, int, str]] = []
    for setting in _SETTING.finditer(text):
        span = _value_of(setting)
        (found if _is_secret(setting) else plain).append(span)
    found += [_value_of(each) for each in _WITHIN_A_VALUE.finditer(text) if _is_secret(each)]
    position = 0
    for token in _TOKEN.finditer(text):
        while position < len(plain) and plain[position][1] <= token.start():
            position += 1
        key = plain[position][2] if position < len(plain) and plain[position][0] < token.end() else ""
        if not _PLAIN_NAME.search(key):
            found += [(start, end, key or "a key") for start, end in _keys_in(token, text)]
    return found


def _value_of(setting: re.Match[str]) -> tuple[int, int, str]:
    return *setting.span(setting.lastgroup or ""), setting["name"]


def _is_secret(setting: re.Match[str]) -> bool:
    name = setting["name"]
    *earlier, last = map(str.lower, _WORDS.findall(name) or [""])
    is_qualified = not (
        _SECRET_WORDS.isdisjoint(earlier) or _PLAIN_NAME.search(last) or _ABOUT_A_SECRET.fullmatch(last)
    )
    return bool(
        (
            is_qualified
            or _SECRET_NAME.search(last)
            or re.search(r"secret_key_base|key-data|access_key_id", name, re.IGNORECASE)
        )
        and not re.search("public|publishable", name, re.IGNORECASE)
        and not _PLAIN_VALUE.fullmatch(setting[setting.lastgroup or ""])
    )


def _keys_in(token: re.Match[str], text: str) -> list[tuple[int, int]]:
    """What looks random, be it a whole value or a part of a URL. A setting's own name is never one."""
    start, end = token.span()
    if (
        named := re.match(r"[A-Za-z_][\w.-]*=(?=[^=])", token[0])
        if not text[start - 1 : start].strip()
        else None
    ):
        start += named.end()
    if "://" not in text[max(text.rfind(" ", 0, start), text.rfind("\n", 0, start), start - 2000, 0) : start]:
        return (
            [(start, end)]
            if any(could_be_a_key(part.encode()) for part in text[start:end].split("."))
            else []
        )
    parts = re.finditer(r"[\w+~-]+", text[start:end])
    return [(start + part.start(), start + part.end()) for part in parts if could_be_a_key(part[0].encode())]
