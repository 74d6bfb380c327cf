"""`keyless gateway`."""

import json
import shlex
import signal
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keyless.cli import flags
from keyless.cli.console import run_async
from keyless.text import say

if TYPE_CHECKING:
    from keyless.sandbox.plan import Plan

_WARNING = (
    "this proxy confines nothing by itself. A program that ignores these variables has the whole network, "
    "and one that runs as you can read the real keys"
)


@flags.with_options(["policy", "use", "allow", "secret", "mode", "audit"])
def gateway(
    port: Annotated[int, typer.Option(min=0, max=65535, help="Default: a free one.", show_default=False)] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the variables as one JSON object.")] = False,
    **options: Any,
) -> None:
    """Run the gateway alone, as a proxy on loopback, and print the variables to export."""
    run_async(_serve, flags.plan_from(options), port, as_json)


async def _serve(plan: "Plan", port: int, as_json: bool) -> None:
    import trio

    from keyless import registries, runs
    from keyless.cli import report
    from keyless.hostfiles import allow_many_descriptors
    from keyless.sandbox.reloading import reload_when_saved
    from keyless.wires.explicit import open_proxy
    from keyless.workspaces import acceptance
    from keyless_gateway.errors import ungrouped
    from keyless_gateway.secrets.vault import Vault
    from keyless_gateway.session import Session, about_policy
    from keyless_policies.model import Policy

    asked = plan.policy

    async def admitted(policy: Policy) -> Policy:
        policy = acceptance.admit(policy, plan.settings, [], say)
        return (await registries.resolve(policy, registries.ask_the_host)).policy

    async def apply(saved: Policy) -> None:
        nonlocal asked
        await session.set_policy(await admitted(saved), plan.secret_variables)
        asked = saved

    allow_many_descriptors()
    run_id, policy = runs.new_run_id(), await admitted(plan.policy)
    await (vault := Vault()).load(policy.secrets.values(), plan.secret_variables)
    about = {"command": ["keyless", "gateway"], "partial": True, **about_policy(policy)}
    with (
        trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals,
        closing(runs.open_log(plan.settings, run_id, plan.audit, about)) as log,
        ungrouped(),
    ):
        session = Session(run_id, policy, vault, log)
        async with open_proxy(session, port) as (variables, _), trio.open_nursery() as nursery:
            variables |= vault.variables(policy)
            lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
            sys.stdout.write(json.dumps(variables) + "\n" if as_json else "".join(lines))
            sys.stdout.flush()
            say(_WARNING)
            nursery.start_soon(reload_when_saved, lambda: asked, apply, [], log, say)
            await anext(signals)
            nursery.cancel_scope.cancel()
    report.summarise(log, run_id, asked.path, quiet=False)
