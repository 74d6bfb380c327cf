"""Reads an agent's definition, and fills in its templates."""

import re
from collections.abc import Mapping
from pathlib import Path

from keyless.spec.agent import Agent
from keyless.spec.errors import UsageError
from keyless.spec.settings import config_file
from keyless_policies import yamlfile
from keyless_policies.model import Input
from keyless_policies.values import names_a_file

BUILT_IN = Path(__file__).parent

_VARIABLE = re.compile(r"\$\{(\w+)(?:: -(\d+))?\}")


def known_agents() -> dict[str, Path]:
    folders = (BUILT_IN, config_file().with_name("agents"))
    return {path.stem.lower(): path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def load_agent(name: str) -> Agent:
    if not (path := Path(name) if name.startswith("/") else known_agents().get(name)):
        raise UsageError(
            f"there is no agent {name!r}. The agents are {', '.join(sorted(known_agents()))}; "
            f"a file is written as ./{name}.yaml"
        )
    data, source = yamlfile.parse(content := yamlfile.read_file(path, str(path)), str(path))
    agent = yamlfile.validate(Agent, data, source)
    if not any("${PROMPT}" in word for word in agent.prompt):
        raise source.error(("prompt",), "`prompt` must say where the prompt goes: add ${PROMPT}")
    for place in agent.files:
        if place.startswith(("/", "~")) or ".." in place.split("/"):
            raise source.error(
                ("files", place), "write the path from the home folder, as in .config/tool.json"
            )
    uses = [str(path.parent / entry) if names_a_file(entry) else entry for entry in agent.use]
    return agent.model_copy(
        update={"name": agent.name or path.stem, "use": uses, "source": Input.of(path, content)}
    )


def fill(template: str, variables: Mapping[str, str]) -> str:
    """${NAME} is a variable of the sandbox, and ${NAME: -20} its last 20 characters. Other text stays."""
    return _VARIABLE.sub(
        lambda match: variables[match[1]][-int(match[2] or 0) :] if match[1] in variables else match[0],
        template,
    )
