"""`drod run`, `drod extend` and `drod plan`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import drod
from drod._utils.display import Display
from drod.cli.options import (
    ConfigArgument,
    DataOption,
    JsonOption,
    OutOption,
    RunArgument,
    SetOption,
    parse_set,
)
from drod.cli.terminal import Terminal


def run(
    config: ConfigArgument = None,
    data: DataOption = None,
    out: OutOption = None,
    assignments: SetOption = None,
) -> None:
    """Train a simulated fleet. The same command resumes a run that was interrupted."""
    from drod.cli.tables import print_results

    with resumable() as terminal:
        results = drod.run(config, data=data, out=out, overrides=parse_set(assignments), display=terminal)
    print_results(results)


def extend(
    run: RunArgument,
    data: Annotated[
        str, typer.Option(metavar="SOURCE", help="The new images, of new classes or known ones.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A folder for the extended run.")],
    assignments: SetOption = None,
) -> None:
    """Continue a finished run with new images. That run is left unchanged."""
    from drod.cli.tables import print_results

    with resumable() as terminal:
        results = drod.extend(run, data=data, out=out, overrides=parse_set(assignments), display=terminal)
    print_results(results)


@contextmanager
def resumable(checkpoint: str = "the last whole round") -> Iterator[Display]:

    terminal = Terminal()
    try:
        yield terminal
    except KeyboardInterrupt:
        terminal.note(f"Stopped. The same command goes on from {checkpoint}.")
        raise


def plan(
    config: ConfigArgument = None,
    data: DataOption = None,
    assignments: SetOption = None,
    latency: Annotated[bool, typer.Option("--latency", help="Also time each tier on this machine.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show each tier's shape and cost, without training or downloading."""
    from drod.cli.tables import print_plan

    tiers = drod.plan(
        config, data=data, overrides=parse_set(assignments), latency=latency, display=Terminal()
    )
    if as_json:
        print(json.dumps({"tiers": [tier.model_dump(mode="json") for tier in tiers]}))
    else:
        print_plan(tiers)
