"""`make bench`: keyless beside its peers, on loopback, in interleaved rounds. It prints Markdown."""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import folders, inspection, logs, peers, starts, traffic
from keyless import Sandbox
from tests.support.cli import keyless


def medians(rounds):
    return {
        name: None if rounds[0][name] is None else statistics.median(each[name] for each in rounds)
        for name in rounds[0]
    }


def table(head, rows):
    def cell(value):
        return (
            ""
            if value is None
            else value
            if isinstance(value, str)
            else f"{value:,.0f}"
            if value >= 20
            else f"{value:.2f}"
        )

    print(
        "".join(f"| {' | '.join(map(cell, row))} |\n" for row in (head, ["---"] * len(head), *rows)),
        flush=True,
    )


def target(name, value, limit, *, at_least):
    met = value >= limit if at_least else value <= limit
    return [name, value, f"{'at least' if at_least else 'at most'} {limit:g}", "met" if met else "missed"]


def rates(folder, port, rounds):
    with traffic.clients(folder, port) as clients:
        results = [{name: traffic.measure(client) for name, client in clients.items()} for _ in range(rounds)]
    found = {name: medians([each[name] for each in results]) for name in clients}
    one, two, bound, unbound, *delays = measures = list(found["direct"])
    table(["", *found], [[measure, *(each[measure] for each in found.values())] for measure in measures])

    def ratio(measure, ours, theirs, limit):
        return target(
            f"{measure}: {ours} to {theirs}",
            found[ours][measure] / found[theirs][measure],
            limit,
            at_least=True,
        )

    return [
        *(ratio(measure, "keyless", "mitmdump", 1.5) for measure in (one, two)),
        *(ratio(measure, "keyless", "squid", 1) for measure in (bound, unbound)),
        *(
            target(
                f"{each}: keyless less mitmdump",
                found["keyless"][each] - found["mitmdump"][each],
                0,
                at_least=False,
            )
            for each in delays
        ),
        *(ratio(measure, "relay", "keyless", 0.6) for measure in (one, bound)),
        ratio(one, "large policy", "keyless", 0.8),
    ]


def times(folder, port, rounds):
    image = keyless("image", "ls", "--default").stdout.strip()
    with Sandbox() as box:
        found = medians([starts.measure(image, box) for _ in range(3 * rounds)])
    table(["", *found], [["ms", *found.values()]])
    pairs = (
        ("keyless run", "docker run", 4),
        ("further sandbox", "docker run", 1.5),
        *((name, "docker exec", 0.1) for name in ("library exec", "read_file", "write_file")),
    )
    return [
        target(f"{ours} to {theirs}", found[ours] / found[theirs], limit, at_least=False)
        for ours, theirs, limit in pairs
    ]


def sharing(folder, port, rounds):
    empty, cluttered = (folders.repository(folder / str(count), count) for count in (0, folders.CLUTTERED))
    first = folders.run("--mount", cluttered)
    found = medians(
        [
            {"empty": folders.run("--mount", empty), "cluttered": folders.run("--mount", cluttered)}
            for _ in range(rounds)
        ]
    )
    table(["--mount", *found, "cluttered, first"], [["ms", *found.values(), first]])
    image = keyless("image", "ls", "--default").stdout.strip()
    small, large = (folders.copies(folders.fill(folder / "copied", count), image) for count in folders.SIZES)
    table(
        ["ms", *(f"{count:,} files" for count in folders.SIZES)],
        [[way, small[way], large[way]] for way in small],
    )
    return [
        target(
            "a cluttered mount less an empty one, ms",
            found["cluttered"] - found["empty"],
            1000,
            at_least=False,
        ),
        target("--copy of ten times the files", large["--copy"] / small["--copy"], 10, at_least=False),
    ]


def crowd(folder, port, rounds):
    errors, megabytes = starts.crowd(folder, port)
    name = f"{starts.CROWD} streaming sandboxes"
    return [
        target(f"{name}: errors", errors, 0, at_least=False),
        target(f"{name}: owner's MB", megabytes, 300, at_least=False),
    ]


def models(folder, port, rounds):
    unread, read = (found := inspection.measure()).values()
    table(
        [f"{len(inspection.BODY) / 1e6:.1f} MB", *unread],
        [[name, *each.values()] for name, each in found.items()],
    )
    return [
        target(
            "what reading a model request adds, ms",
            read["request, ms"] - unread["request, ms"],
            10,
            at_least=False,
        )
    ]


def log(folder, port, rounds):
    head = ["", *(f"{size:,} records, s" for size in logs.SIZES), "peak MB"]
    table(head, [[name, *figures] for name, figures in logs.measure(folder).items()])
    return []


def main():
    parts = {part.__name__: part for part in (rates, times, sharing, crowd, models, log)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["KEYLESS_STATE_DIR"] = f"{name}/state"
        (folder := Path(name)).chmod(0o755)
        with peers.upstream(folder) as port:
            rows = [
                row
                for name, part in parts.items()
                if given.only in (None, name)
                for row in part(folder, port, given.rounds)
            ]
    table(["Measure", "Result", "Target", ""], rows)


if __name__ == "__main__":
    sys.exit(main())
