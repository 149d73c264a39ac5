"""`drod run` and `drod plan`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from drod.cli.options import ConfigArgument, DataOption, JsonOption, SetOption


def run(
    config: ConfigArgument = None,
    data: DataOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder. The default is one under runs/.")
    ] = None,
    assignments: SetOption = None,
) -> None:
    """Train a simulated fleet. The same command resumes a run that was cut short."""
    from drod import api
    from drod.cli.tables import print_results
    from drod.cli.terminal import Terminal
    from drod.settings.keys import parse_assignments

    terminal = Terminal()
    try:
        results = api.run(
            config, data=data, out=out, overrides=parse_assignments(assignments or []), display=terminal
        )
    except KeyboardInterrupt:
        terminal.note("Stopped. The same command goes on from the last whole round.")
        raise
    print_results(results)


def plan(
    config: ConfigArgument = None,
    data: DataOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each tier's shape and cost, without training or downloading."""
    from drod import api
    from drod.cli.tables import print_plan
    from drod.cli.terminal import Terminal
    from drod.settings.keys import parse_assignments

    tiers = api.plan(config, data=data, overrides=parse_assignments(assignments or []), display=Terminal())
    if as_json:
        print(json.dumps({"tiers": [tier.model_dump(mode="json") for tier in tiers]}))
    else:
        print_plan(tiers)
