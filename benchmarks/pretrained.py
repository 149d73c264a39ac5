"""Pretrained weights against random ones on a few hundred images: `python -m benchmarks.pretrained`.

Each seed draws its own classes and images. Every start gets the settings that drod chooses for them.
"""

import tempfile
from enum import StrEnum
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated, Any

import numpy as np
import typer

import drod
from drod.cli.options import SetOption
from drod.cli.terminal import Terminal, print_line, print_table
from drod.data import Dataset, load_dataset
from drod.settings.data import DataSettings
from drod.settings.keys import parse_assignments

CLASSES, TASKS, TRAINING_PER_CLASS, SCORED_PER_CLASS = 10, 2, 30, 100

_PRETRAINED = {"model.pretrained": "timm/resnet18.a1_in1k"}
STARTS: dict[str, dict[str, Any]] = {
    "pretrained": _PRETRAINED,
    "unordered": _PRETRAINED | {"model.reorder": False},
    "scratch": {},
    "scratch-same-network": {"model.width": 64, "model.stem": "imagenet", "data.image_size": 96},
}
Start = StrEnum("Start", {name: name for name in STARTS})


def write_sample(dataset: Dataset, seed: int, validation: bool, path: Path) -> None:
    rng, train = np.random.default_rng(seed), dataset.train
    classes = rng.choice(len(dataset.classes), CLASSES, replace=False)
    drawn = [rng.permutation(np.flatnonzero(train.labels == label)) for label in classes]
    taught = np.concatenate([rows[:TRAINING_PER_CLASS] for rows in drawn])
    if validation:
        split, scored = train, np.concatenate([rows[-SCORED_PER_CLASS:] for rows in drawn])
    else:
        split, scored = dataset.test, np.flatnonzero(np.isin(dataset.test.labels, classes))
    names = np.array(dataset.classes)
    np.savez(
        path,
        x_train=train.images[taught],
        y_train=names[train.labels[taught]],
        x_test=split.images[scored],
        y_test=names[split.labels[scored]],
    )


def main(
    starts: Annotated[list[Start] | None, typer.Argument(help="All, if left out.")] = None,
    data: Annotated[str, typer.Option(help="CIFAR-100, or a copy of it.")] = "cifar100",
    seeds: Annotated[list[int] | None, typer.Option("--seed", help="0, 1 and 2, if left out.")] = None,
    validation: Annotated[bool, typer.Option(help="For tuning: score on spare training images.")] = False,
    assignments: SetOption = None,
) -> None:
    """Print each tier's class-IL accuracy from each start, as the mean and deviation over the seeds."""
    terminal, seeds = Terminal(), seeds or [0, 1, 2]
    dataset = load_dataset(DataSettings(source=data), terminal)
    shared = {"data.tasks": TASKS} | parse_assignments(assignments or [])
    rows = []
    for start in starts or Start:
        runs = []
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                write_sample(dataset, seed, validation, sample := Path(folder, "sample.npz"))
                overrides = STARTS[start] | shared | {"seed": seed}
                results = drod.run(data=sample, out=Path(folder, "run"), overrides=overrides)
            runs.append(results)
            scores = ", ".join(f"{tier.class_il:.1f}" for tier in results.tiers)
            terminal.note(f"{start}, seed {seed}: {scores} in {results.seconds.total:.0f} s")
        by_tier = zip(*([tier.class_il for tier in results.tiers] for results in runs), strict=True)
        rows.append([start, *map(_summary, by_tier)])
    print_table(["Start", *(f"Tier {tier}" for tier in range(len(rows[0]) - 1))], rows)
    print_line(f"Class-IL percentages on {'validation' if validation else 'test'} images, seeds {seeds}.")


def _summary(values: tuple[float, ...]) -> str:
    return f"{fmean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


if __name__ == "__main__":
    typer.run(main)
