"""A coding agent's definition."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from keyless_policies.model import Input
from keyless_policies.options import Variables
from keyless_policies.values import Folded, OneOrMany, Section, Trimmed, VariableName

PROMPT, ARGUMENTS = "${PROMPT}", "${ARGS}"


class SetUp(Section):
    env: Variables = {}
    files: dict[Trimmed, str] = {}
    """Files to create, by their path in the home folder."""


class Login(SetUp):
    name: Annotated[str, Folded]
    when: OneOrMany[VariableName] = []
    """Variables of the host that must be set for it to be chosen, beside its secret's."""
    providers: OneOrMany[Trimmed] = []
    """What chooses it in a model written as PROVIDER/MODEL, beside its name."""
    use: OneOrMany[Trimmed] = []
    api: Trimmed
    """The preset whose secret it replaces."""
    secret: VariableName
    details: dict[str, Any] = {}
    """Keys for that secret, as in a policy."""
    url: Trimmed
    """The API's usual base URL."""
    base_url: Trimmed = ""
    """Where the host's variables name another."""
    with_base_url: SetUp = SetUp()
    from_host: Variables = {}
    """Plain settings, made of the host's variables as a shell would. An empty one is left out."""


class Mcp(Section):
    file: Trimmed
    """The JSON or TOML file in the home folder that lists servers."""
    key: Trimmed
    transports: dict[Literal["stdio", "sse", "streamable-http"], dict[str, Any]]
    """A server's fields. A value may be ${URL}, ${HEADERS}, ${COMMAND}, ${ARGS}, or ${WORDS} for those two together."""


class Agent(SetUp):
    name: Trimmed = ""
    install: OneOrMany[str] = []
    """Shell commands that run as root when the image is built."""
    use: OneOrMany[Trimmed] = []
    """Presets and policy files to add."""
    logins: list[Login] = []
    """The first that the host has set is used."""
    interactive: Annotated[list[str], Field(min_length=1)]
    prompt: Annotated[list[str], Field(min_length=1)]
    """The command for one prompt, which stands in it as ${PROMPT}."""
    model: list[str] = []
    """The arguments that choose the model, which stands in them as ${MODEL}."""
    resume: list[str] = []
    """The arguments that continue the last conversation. ${LAST} is the newest transcript's name, less its ending."""
    resume_interactive: list[str] = []
    """The same, where they differ in a terminal."""
    conversations: OneOrMany[Trimmed] = []
    """The folders in the home folder that hold them."""
    transcripts: Trimmed = "*"
    """A pattern for the end of the path of each file there that is one."""
    personal: dict[Trimmed, list[Trimmed] | None] = {}
    """The user's own files and folders, from the home folder. Of one with a list, only those keys are copied."""
    mcp: Mcp | None = None
    """How it is given a task's MCP servers."""
    skills: Trimmed = ""
    """The folder in the home folder for a task's skills."""
    source: Input | None = None

    def command(
        self, prompt: str | None, model: str | None = None, more: Sequence[str] = (), last: str | None = None
    ) -> list[str]:
        """With `last`, it resumes that conversation."""
        resuming = (prompt is None and self.resume_interactive) or self.resume
        resuming = [] if last is None else [word.replace("${LAST}", last) for word in resuming]
        arguments = [
            *resuming,
            *(word.replace("${MODEL}", model) for word in self.model if model),
            *more,
        ]
        words = self.interactive if prompt is None else self.prompt
        words = words if ARGUMENTS in words else [words[0], ARGUMENTS, *words[1:]]
        return [
            each
            for word in words
            for each in (arguments if word == ARGUMENTS else [word.replace(PROMPT, prompt or "")])
        ]
