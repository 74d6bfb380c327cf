"""Reads an agent's definition."""

from pathlib import Path

from keyless.spec.agent import PROMPT, Agent
from keyless.spec.errors import UsageError
from keyless.spec.settings import config_file
from keyless_policies import yamlfile
from keyless_policies.model import Input
from keyless_policies.values import names_a_file

BUILT_IN = Path(__file__).parent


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
    if not any(PROMPT in word for word in agent.prompt):
        raise source.error(("prompt",), "`prompt` must say where the prompt goes: add ${PROMPT}")
    set_ups = [agent, *agent.logins, *(login.with_base_url for login in agent.logins)]
    files = [place for each in set_ups for place in each.files]
    for key, places in (
        ("files", files),
        ("mcp", [agent.mcp.file] if agent.mcp else []),
        ("skills", [agent.skills] * bool(agent.skills)),
        ("conversations", agent.conversations),
        ("personal", agent.personal),
    ):
        for place in places:
            if place.startswith(("/", "~")) or {"..", ".", ""} & {*place.rstrip("/").split("/")}:
                raise source.error(
                    (key, place), "write the path from the home folder, as in .config/tool.json"
                )
    # A file that came with a project must not read the host's files or variables, or run its programs.
    reads_host = any("from" in each.details or each.from_host or each.base_url for each in agent.logins)
    if name.startswith("/") and (agent.personal or reads_host):
        problem = f"only an agent in {config_file().with_name('agents')} may have `personal`, "
        problem += "or a login with `from_host`, `base_url` or `from`"
        raise source.error((), problem)
    uses = [str(path.parent / entry) if names_a_file(entry) else entry for entry in agent.use]
    return agent.model_copy(
        update={"name": agent.name or path.stem, "use": uses, "source": Input.of(path, content)}
    )
