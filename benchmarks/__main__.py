from enum import StrEnum
from typing import Annotated

import torch
import typer

from benchmarks import (
    against_pfl,
    against_pytorch,
    auto,
    data_checks,
    frozen,
    growth,
    long_runs,
    overheads,
    photo_round,
    predict_once,
    service,
)
from drod import load_settings
from drod.cli.options import DataOption, SetOption
from drod.cli.terminal import print_line
from drod.nn.engine import choose_runtime
from drod.settings.keys import parse_assignments

Part = StrEnum(
    "Part",
    [
        "pytorch",
        "mobilenet",
        "pfl",
        "auto",
        "overheads",
        "growth",
        "long",
        "checks",
        "frozen",
        "service",
        "predict",
    ],
)


def main(
    parts: Annotated[list[Part] | None, typer.Argument()] = None,
    repeats: int = 3,
    data: DataOption = None,
    photos: Annotated[str | None, typer.Option(help="A folder of photos, for the last four parts.")] = None,
    assignments: SetOption = None,
) -> None:
    """Benchmark the paper preset: all the parts, or those named. The part overheads reads --data."""
    settings = load_settings("paper", parse_assignments(assignments or []))
    hardware = ", ".join(f"{name} {value}" for name, value in choose_runtime(settings).describe().items())
    print_line(f"PyTorch {torch.__version__}, {hardware}")
    work = {
        Part.pytorch: lambda: against_pytorch.compare(settings, repeats),
        Part.mobilenet: lambda: photo_round.compare(settings, repeats),
        Part.pfl: lambda: against_pfl.compare(settings, repeats),
        Part.auto: lambda: auto.compare(settings, repeats),
        Part.overheads: lambda: overheads.measure(settings, data),
        Part.growth: lambda: growth.measure(settings, repeats),
        Part.long: long_runs.measure,
        Part.checks: lambda: data_checks.measure(photos or data, repeats),
        Part.frozen: lambda: frozen.measure(photos or data),
        Part.service: lambda: service.measure(photos, repeats),
        Part.predict: lambda: predict_once.compare(photos, repeats),
    }
    for part in parts or Part:
        print_line(f"\n== {part}")
        work[part]()


if __name__ == "__main__":
    typer.run(main)
