"""Gives a coding agent a task's MCP servers, in the form that its definition names."""

from typing import Any

from keyless.agents import documents
from keyless.spec.agent import Agent
from keyless.spec.errors import TaskError
from keyless.trials.config import EnvironmentTable


def equipped(agent: Agent, environment: EnvironmentTable) -> Agent:
    if environment.skills_dir and not agent.skills:
        raise TaskError(f"the task has skills, and the definition of {agent.name} has no `skills`")
    if not environment.mcp_servers:
        return agent
    servers, mcp = {}, agent.mcp
    for each in environment.mcp_servers:
        if not (mcp and each.transport in mcp.transports):
            raise TaskError(
                f"the definition of {agent.name} has no `mcp` for {each.name}'s transport, {each.transport}"
            )
        known = {
            "URL": each.url,
            "HEADERS": each.headers,
            "COMMAND": each.command,
            "ARGS": each.args,
            "WORDS": [each.command, *each.args],
        }
        fields: dict[str, Any] = mcp.transports[each.transport]
        servers[each.name] = {key: known.get(str(value).strip("${}"), value) for key, value in fields.items()}
    assert mcp
    files = documents.joined(
        [*agent.files.items(), (mcp.file, documents.write(mcp.file, {mcp.key: servers}))]
    )
    return agent.model_copy(update={"files": files})
