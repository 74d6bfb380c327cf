"""What a run says on stderr as it ends."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from keyless.host import runs
from keyless.host.files import read_record
from keyless.host.text import counted, dollars, printable, say
from keyless.spec.command import Exit
from keyless.spec.settings import Settings
from keyless.workspaces.changes import Changes
from keyless_gateway import AuditError, Summary, read_rows

if TYPE_CHECKING:
    from keyless_gateway import LogStatus

_MOST_LINES = 6


def explain_ending(ending: Exit) -> None:
    if ending.outcome == "timeout":
        say("the command was ended at its time-out")
    elif ending.outcome == "budget":
        say(f"the agent has ended. {ending.why}")
    elif ending.oom_kills:
        who = "the command" if ending.outcome == "oom" else "a process"
        say(f"{who} ran out of memory: raise --memory")


def summarise(log: "LogStatus", run_id: str, policy: Path | None, *, quiet: bool) -> None:
    if log.failures:
        say(
            f"the audit log {log.path} could not take {counted(log.failures, 'record')}. "
            "Whatever could not be recorded was refused. "
            + ("It is at its limit: raise `log_size`" if log.is_full else "Is its disk full?")
        )
    if quiet:
        return
    try:
        lines = list(summary_lines(summary := Summary().add_all(read_rows(log.path))))
        if policy and summary.lacks_allow_rules:
            lines.append(
                f"to allow keyless policy allow {shlex.quote(str(policy))} HOST [--method M] [--path P]"
            )
    except AuditError as error:
        lines = [str(error)]
    for line in [*lines, f"log      keyless log {run_id}"] if lines else ["no network traffic"]:
        say(printable(line))


def summary_lines(summary: Summary) -> Iterator[str]:
    if summary.reached:
        yield f"reached  {_listed(summary.reached)}"
    if summary.published:
        yield f"served   port {_listed(summary.published)}"
    for label, problems in (("refused", summary.refused), ("failed ", summary.failed)):
        for (host, reason), count in problems.most_common(_MOST_LINES):
            yield f"{label}  {host} ({count}, {reason}): {summary.examples.get((host, reason), '')}"
        if len(problems) > _MOST_LINES:
            yield f"{label}  and {len(problems) - _MOST_LINES} more"
    if summary.expected:
        yield f"muted    {_listed(summary.expected)}: refused, as the policy expects"
    secrets, models = summary.tables["secrets"], summary.tables["models"]
    for name in dict.fromkeys(name for name, _ in secrets):
        hosts = Counter({host: totals.requests for (each, host), totals in secrets.items() if each == name})
        yield f"secret   {name} went to {_listed(hosts)}"
    for (name,), used in [each for each in models.items() if each[1].input_tokens + each[1].output_tokens][
        :_MOST_LINES
    ]:
        cost = "no known price" if used.unpriced else dollars(used.cost_usd)
        yield f"model    {name}: {used.input_tokens:,} tokens in, {used.output_tokens:,} out, {cost}"
    for label, name in (("pushed ", "pushes"), ("tools  ", "tools")):
        done = Counter(
            {" ".join(key): each.requests - each.refused for key, each in summary.tables[name].items()}
        )
        if +done:
            yield f"{label}  {_listed(+done)}"
    if summary.scrubbed:
        yield f"scrubbed {counted(summary.scrubbed, 'real value')} out of responses"
    for name, header in list(summary.unswapped)[:_MOST_LINES]:
        if header.startswith("("):
            yield f"note     {name} was not swapped in the {header[1:-1]}: give it `in: [header, {header[1:-1]}]`"
        else:
            yield f"note     {name} was not swapped in the {header} header: give it `headers: [{header}]`"


def _listed(counts: Counter[str]) -> str:
    shown = ", ".join(f"{name} ({count})" for name, count in counts.most_common(_MOST_LINES))
    return shown + (f" and {len(counts) - _MOST_LINES} more" if len(counts) > _MOST_LINES else "")


def tell_changes(settings: Settings, run_id: str, *, quiet: bool) -> None:
    changes = None if quiet else read_record(runs.changes_file(settings, run_id), Changes)
    for line in changes.summary(run_id) if changes else ():
        say(printable(line))
