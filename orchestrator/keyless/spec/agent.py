"""A coding agent's definition."""

from typing import Annotated

from pydantic import Field

from keyless_policies.model import Input
from keyless_policies.options import Variables
from keyless_policies.values import OneOrMany, Section, Trimmed


class Agent(Section):
    name: Trimmed = ""
    install: OneOrMany[str] = []
    """Shell commands that run as root when the image is built."""
    use: OneOrMany[Trimmed] = []
    """Presets and policy files to add."""
    env: Variables = {}
    files: dict[Trimmed, str] = {}
    """Files to create, by their path in the home folder."""
    interactive: Annotated[list[str], Field(min_length=1)]
    prompt: Annotated[list[str], Field(min_length=1)]
    """The command for one prompt, which stands in it as ${PROMPT}."""
    source: Input | None = None

    def command(self, prompt: str | None) -> list[str]:
        return (
            self.interactive
            if prompt is None
            else [word.replace("${PROMPT}", prompt) for word in self.prompt]
        )
