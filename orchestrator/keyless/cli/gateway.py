"""`keyless gateway`."""

import json
import shlex
import signal
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keyless.cli import flags
from keyless.cli.console import run_async
from keyless.host.text import say

if TYPE_CHECKING:
    from keyless.spec.plan import Plan

_WARNING = (
    "this proxy confines nothing by itself. A program that ignores these variables has the whole network, "
    "and one that runs as you can read the real keys"
)


@flags.with_options(["policy", "use", "allow", "secret", "mode", "budget", "capture", "audit"])
def gateway(
    port: Annotated[int, typer.Option(min=0, max=65535, help="Default: a free one.", show_default=False)] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the variables as one JSON object.")] = False,
    **options: Any,
) -> None:
    """Run the gateway alone, as a proxy on loopback, and print the variables to export."""
    run_async(_serve, flags.plan_from(options), port, as_json)


async def _serve(plan: "Plan", port: int, as_json: bool) -> None:
    import trio

    from keyless.backends.local.backend import LocalBackend
    from keyless.backends.local.proxy import open_proxy
    from keyless.backends.seam import Image
    from keyless.cli import report
    from keyless.host.files import allow_many_descriptors
    from keyless.host.progress import Progress
    from keyless.sandbox.egress import Egress
    from keyless.sandbox.images import Images
    from keyless_gateway import ungrouped

    allow_many_descriptors()
    egress = await Egress.prepare(plan, [], say)
    resolve = Images(LocalBackend(), plan, Progress(), Image("", "")).resolve
    with ungrouped(), trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with (
            egress.recording(resolve, {"command": ["keyless", "gateway"], "partial": True}),
            open_proxy(egress.session, port) as (variables, _),
        ):
            variables |= egress.session.variables
            lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
            sys.stdout.write(json.dumps(variables) + "\n" if as_json else "".join(lines))
            sys.stdout.flush()
            say(_WARNING)
            await anext(signals)
    report.summarise(egress.session.log, egress.run_id, egress.asked_policy.path, quiet=False)
