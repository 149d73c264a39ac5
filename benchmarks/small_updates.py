"""Many small extensions against one run on the same training images: `python -m benchmarks.small_updates`.

Three sites, one in each tier, hold half, three tenths and a fifth of each class. Each seed draws its own ten
classes and images. Runs get the settings that drod chooses, and are scored on images that no site has.
"""

import csv
import tempfile
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from PIL import Image

import drod
from drod.cli.options import SetOption
from drod.cli.terminal import print_line
from drod.data import Split, load_dataset
from drod.runs.held_out import read_held_out
from drod.settings.data import DataSettings
from drod.settings.keys import parse_assignments

CLASSES, SCORED_PER_CLASS = 10, 100
SETTINGS = {"model.width": 8, "data.tasks": 1, "fleet.roster": {"a": 0, "b": 1, "c": 2}, "runtime.cores": 1}

_SITE_IN_TURN = "aabacbaabc"
_LONE_SITE = dict(zip(range(2, 13, 2), "cbacbc", strict=True))
_LATE_SHARE, _CLASS_OF_SMALLEST = 0.35, 7


class Arrival(StrEnum):
    CLASSES = "classes"
    """Two classes at first, and then one in each update."""
    MONTH = "month"
    """Four classes at first, and 12 updates. Odd ones bring a class, once to the smallest site alone. In even
    ones, a single site has more images of known classes."""


class Photo(NamedTuple):
    row: int
    site: str
    update: int


def load_pool(source: str, size: int) -> Split:
    """The training images; or all the digits, whose training split has none that drod would hold out."""
    dataset = load_dataset(DataSettings(source=source, image_size=size), drod.Display())
    if source != "digits":
        return dataset.train
    parts = ((split.images, split.labels, split.keys) for split in (dataset.train, dataset.test))
    return Split(*map(np.concatenate, zip(*parts, strict=True)))


def draw(by_class: Iterable[np.ndarray], arrival: Arrival, rng: np.random.Generator) -> Iterator[Photo]:
    for place, rows in enumerate(by_class):
        for turn, row in enumerate(rows.tolist()):
            site, update = _SITE_IN_TURN[turn % len(_SITE_IN_TURN)], max(0, 2 * place - 7)
            later = [one for one, lone in _LONE_SITE.items() if one > update and lone == site]
            if arrival == Arrival.CLASSES:
                update = max(0, place - 1)
            elif place == _CLASS_OF_SMALLEST:
                site = "c"
            elif later and rng.random() < _LATE_SHARE:
                update = int(rng.choice(later))
            yield Photo(row, site, update)


def compare(
    pool: Split, per_class: int, arrival: Arrival, overrides: dict[str, Any], folder: Path
) -> tuple[list[float], list[float]]:
    """Each tier's accuracy per image after the updates, and after one run. `overrides` has the seed."""
    rng, overrides = np.random.default_rng(overrides["seed"]), SETTINGS | overrides
    classes = rng.permutation(np.unique(pool.labels))[:CLASSES]
    drawn = [rng.permutation(np.flatnonzero(pool.labels == label)) for label in classes]
    scored = np.concatenate([rows[per_class:][-SCORED_PER_CLASS:] for rows in drawn])
    np.savez(folder / "scored.npz", x_test=pool.images[scored], y_test=pool.labels[scored])
    photos = list(draw((rows[:per_class] for rows in drawn), arrival, rng))
    for photo in photos:
        Image.fromarray(pool.images[photo.row]).save(folder / f"{photo.row}.png")

    def write_table(name: str, some: Iterable[Photo], held_out: set[bytes] | None = None) -> Path:
        with (path := folder / f"{name}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["path", "label", "client"] + ["split"] * bool(held_out))
            for row, site, _ in some:
                split = ["test" if pool.images[row].tobytes() in held_out else "train"] if held_out else []
                table.writerow([f"{row}.png", pool.labels[row], site, *split])
        return path

    run = folder / "0"
    for update in sorted({photo.update for photo in photos}):
        data = write_table(str(update), (photo for photo in photos if photo.update == update))
        if update:
            drod.extend(run, data=data, out=(run := folder / str(update)))
        else:
            drod.run(data=data, out=run, overrides=overrides)
    held_out = {image.tobytes() for image in read_held_out(run).images}
    drod.run(data=write_table("all", photos, held_out), out=folder / "all", overrides=overrides)

    def accuracies(run: Path) -> list[float]:
        return [tier.accuracy_per_image for tier in drod.evaluate(run, data=folder / "scored.npz").tiers]

    return accuracies(run), accuracies(folder / "all")


def main(
    arrival: Arrival,
    data: str = "digits",
    size: Annotated[int, typer.Option(help="The side of the images.")] = 8,
    per_class: Annotated[int, typer.Option(help="Images of each class, with those held out.")] = 30,
    seeds: Annotated[list[int] | None, typer.Option("--seed", help="0, 1 and 2, if left out.")] = None,
    assignments: SetOption = None,
) -> None:
    """Print each tier's accuracy per image, in percent."""
    pool = load_pool(data, size)
    for seed in seeds or [0, 1, 2]:
        overrides = parse_assignments(assignments or []) | {"seed": seed, "data.flip": data != "digits"}
        with tempfile.TemporaryDirectory() as folder:
            results = compare(pool, per_class, arrival, overrides, Path(folder))
        updated, whole = (
            f"{' '.join(f'{tier:.1f}' for tier in one)} (mean {fmean(one):.1f})" for one in results
        )
        print_line(f"{data}, seed {seed}: updates {updated}, one run {whole}")


if __name__ == "__main__":
    typer.run(main)
