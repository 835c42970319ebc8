"""The regression check: python -m bench.compare OLD [--all] [--only REGEX]

OLD is another checkout, or a saved timings table. Exits with 1 if this checkout is slower or lacks a benchmark.
"""

import re
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from fastgtd.benchmarking.process import Failure, Process
from fastgtd.benchmarking.verdicts import FAILING, Finding, against_saved, conclusion, confirmed, side_by_side

HERE = Path(__file__).parents[1]


class Checkout(Process):
    """A process that runs this suite's benchmarks, on request, with the fastgtd of `folder`."""

    def __init__(self, folder):
        first, then = str(folder.resolve()), str(HERE)
        super().__init__(f"sys.path.insert(0, {first!r}); import fastgtd; sys.path.insert(0, {then!r})")

    def timer(self, name):
        return partial(self.call, "bench.serve:timed_round", name)


def refuse(message):
    print(f"Error: {message}", file=sys.stderr)
    raise typer.Exit(2)


def greeting(folder):
    try:
        with Checkout(folder) as checkout:
            return checkout.call("bench.serve:greeting")
    except Failure as failure:
        refuse(f"{folder} could not list its benchmarks: {failure}")


@contextmanager
def comparison(new, old):
    """Gives a function from a benchmark's name to its finding. `old` is a checkout's folder, or a table."""
    with ExitStack() as stack:
        ours = stack.enter_context(Checkout(new))
        theirs = stack.enter_context(Checkout(old)) if isinstance(old, Path) else None

        def compare(name):
            try:
                if theirs:
                    return side_by_side(ours.timer(name), theirs.timer(name))
                if (rows := old[old["benchmark"] == name]).empty:
                    return Finding("MISSING", "the table has no such benchmark")
                return against_saved(ours.timer(name), rows)
            except Failure as failure:
                return Finding("MISSING", f"{failure.kind}: {failure}")

        yield compare


def main(
    old: Path,
    everything: Annotated[bool, typer.Option("--all", help="Not only the quick benchmarks.")] = False,
    only: Annotated[str, typer.Option(help="Only benchmarks whose names match this regular expression.")] = "",
    new: Annotated[Path, typer.Option(help="The checkout under test.")] = HERE,
):
    if not (old / "fastgtd").is_dir() and not (old.is_file() and old.suffix == ".parquet"):
        refuse(f"{old} is neither a checkout of fastgtd nor a Parquet table of timings.")
    current = greeting(new)
    if old.is_dir():
        other, theirs = old, greeting(old)["benchmarks"]
    else:
        other = pd.read_parquet(old)
        if "implementation" not in other:
            refuse(f"{old} is not a table of this suite. For a sweep's own, use fastgtd bench --against.")
        other = other.query("implementation == 'fastgtd'")
        theirs = dict.fromkeys(other["benchmark"], False)
        if others := set(other["processor"]) - {current["processor"]}:
            refuse(f"{old} was timed on another processor, {others.pop()}. Compare with a checkout.")
    ours = current["benchmarks"]
    chosen = [name for name in ours | theirs if re.search(only, name) and (everything or only or ours.get(name, True))]
    if not chosen:
        refuse(f"No benchmark's name matches '{only}'.")
    verdicts = {}
    for name, finding in confirmed(chosen, partial(comparison, new, other)):
        print(f"{name:<40}{finding.verdict:<8}{finding.reason}", flush=True)
        verdicts[name] = finding.verdict
    print(conclusion(verdicts))
    raise typer.Exit(any(each in FAILING for each in verdicts.values()))


if __name__ == "__main__":
    typer.run(main)
