"""How far answers can be trusted: `python -m benchmarks.answers --help`.

Every figure is a percentage, for tiers 0, 1 and so on. A dataset here is a folder with `train/` and `test/`,
each with a folder for every class.
"""

import csv
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Annotated

import numpy as np
import typer

import drod
from drod.answers.evidence import Labelled, may_fit
from drod.answers.field import fit_to_field
from drod.answers.output import Answers, Outputs
from drod.answers.review import SUSPECTS_FILE
from drod.cli.options import SetOption
from drod.cli.terminal import print_line
from drod.data import load_labelled
from drod.data.dataset import Images, Mask
from drod.data.digests import digests
from drod.learners import open_model
from drod.runs.held_out import read_held_out
from drod.runs.model import Model, Tier, chunks, joined
from drod.settings.data import DataSettings
from drod.settings.keys import parse_assignments

MOST_FOREIGN = 400
CHANGED_SHARE = 0.05

PresetOption = Annotated[str | None, typer.Option(help="frozen, or none for the trained learner.")]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def unknown(run: Path, foreign: list[Path]) -> None:
    """A finished run on its held-out images, on other datasets' test images, and on blank frames."""
    model = open_model(run)
    known = read_held_out(run)
    others = {source.name: _test_images(model, source) for source in foreign}
    others["blank"] = _blanks(model.image_size)
    for index, tier in enumerate(map(model.tier, range(model.tiers))):
        fitted = tier.rule.calibration
        rows = np.flatnonzero(~may_fit(digests(known.images)) | (fitted.fitted_on != "half"))
        answers = tier.rule.answers(_outputs(tier, known.images, rows))
        is_right = answers.labels == known.labels[rows]
        parts = [
            f"known: {_sure(answers, fitted.threshold)}, right when sure {_percent(is_right[answers.sure])}",
            f"called unknown {_percent(answers.unknown)}",
        ]
        for name, images in others.items():
            answers = tier.rule.answers(_outputs(tier, images))
            parts.append(f"{name}: {_sure(answers, fitted.threshold)}, unknown {_percent(answers.unknown)}")
        print_line(f"Tier {index}. {'; '.join(parts)}.")


@app.command()
def untaught(data: Path, preset: PresetOption = None, assignments: SetOption = None) -> None:
    """Teach two classes in three, and ask about the test photos of the rest."""
    left_out = sorted(folder.name for folder in (data / "train").iterdir())[::3]
    files = sorted(data.glob("*/*/*"))
    taught = {file: file.parent.name for file in files if file.parent.name not in left_out}
    with _trained_on(taught, preset, assignments) as run:
        model = open_model(run)
        asked = {file: file.parent.name for file in data.glob("test/*/*") if file not in taught}
        images = _test_images(model, _link(asked, run.with_name("untaught")))
        known = drod.evaluate(run)
        for index, tier in enumerate(map(model.tier, range(model.tiers))):
            answers = tier.rule.answers(_outputs(tier, images))
            taught_sure = 100 * (known.tiers[index].sure or 0) / sum(known.images)
            print_line(
                f"Tier {index}. Untaught: sure {_percent(answers.sure)}, "
                f"unknown {_percent(answers.unknown)}. Taught: sure {taught_sure:.1f}."
            )


@app.command()
def field(run: Path, splits: int = 10) -> None:
    """Fit as `drod calibrate` does to a random half of a run's held-out images, and score on the rest."""
    model = open_model(run)
    images, labels, *_ = read_held_out(run)
    keys = digests(images)
    for index, tier in enumerate(map(model.tier, range(model.tiers))):
        scores, features = _outputs(tier, images)
        shares = []
        accuracies = []
        for seed in range(splits):
            fit, rest = np.array_split(np.random.default_rng(seed).permutation(len(labels)), 2)
            photos = Labelled(Outputs(scores[fit], features[fit]), labels[fit], keys[fit])
            rule, _ = fit_to_field(tier.rule, photos, tier.rule.calibration.aim, tier.rule_from)
            answers = rule.answers(Outputs(scores[rest], features[rest]))
            shares.append(100 * answers.sure.mean())
            if answers.sure.any():
                accuracies.append(100 * (answers.labels == labels[rest])[answers.sure].mean())
        print_line(
            f"Tier {index}. Sure {_range(shares)}. Right when sure {_range(accuracies)}, in the "
            f"{len(accuracies)} of {splits} splits that gave a threshold."
        )


@app.command()
def labels(
    data: Path, preset: PresetOption = None, classes: int = 0, seed: int = 0, assignments: SetOption = None
) -> None:
    """Change 5% of the training labels, and count them among as many suspects. 0 `classes` are all."""
    rng = np.random.default_rng(seed)
    names = sorted(folder.name for folder in (data / "train").iterdir())
    names = rng.choice(names, classes or len(names), replace=False).tolist()
    given = {file: file.parent.name for file in sorted(data.glob("*/*/*")) if file.parent.name in names}
    training = [file for file in given if file.parents[1].name == "train"]
    changed = [
        training[row] for row in rng.permutation(len(training))[: round(CHANGED_SHARE * len(training))]
    ]
    for file in changed:
        given[file] = rng.choice([name for name in names if name != given[file]])
    with (
        _trained_on(given, preset, assignments) as run,
        (run / SUSPECTS_FILE).open(encoding="utf-8") as table,
    ):
        suspects = [Path(row["path"]).name for row in csv.DictReader(table)]
    found = np.isin(list(map(_link_name, changed)), suspects[: len(changed)])
    print_line(
        f"{_percent(found)} of the {len(changed)} changed labels are among the first {len(changed)} of "
        f"{len(suspects)} suspects."
    )


@contextmanager
def _trained_on(given: dict[Path, str], preset: str | None, assignments: list[str] | None) -> Iterator[Path]:
    """A run on the files of `given`, under those labels."""
    with tempfile.TemporaryDirectory() as scratch:
        data = _link(given, Path(scratch, "data"))
        drod.run(preset, data=data, out=Path(scratch, "run"), overrides=parse_assignments(assignments or []))
        yield Path(scratch, "run")


def _link(given: dict[Path, str], root: Path) -> Path:
    for file, label in given.items():
        (folder := root / file.parents[1].name / label).mkdir(parents=True, exist_ok=True)
        (folder / _link_name(file)).symlink_to(file.resolve())
    return root


def _link_name(file: Path) -> str:
    return f"{file.parent.name}-{file.name}"


def _test_images(model: Model, source: Path) -> Images:
    settings = {"source": str(source), "image_size": model.image_size, "resize": model.resize}
    images = load_labelled(DataSettings.model_validate(settings), drod.Display()).images
    return images[np.sort(np.random.default_rng(0).permutation(len(images))[:MOST_FOREIGN])]


def _blanks(size: int) -> Images:
    """Five greys and fifteen random colours, without and with noise. Only black and white helped the rule."""
    rng = np.random.default_rng(0)
    colours = [*([level] * 3 for level in (0, 32, 128, 192, 255)), *rng.integers(0, 256, (15, 3))]
    plain = np.stack([np.full((size, size, 3), colour) for colour in colours])
    return np.concatenate([plain, plain + rng.normal(0, 3, plain.shape)]).clip(0, 255).astype(np.uint8)


def _outputs(tier: Tier, images: Images, rows: np.ndarray | None = None) -> Outputs:
    return joined(map(tier.outputs, chunks(images, np.arange(len(images)) if rows is None else rows)))


def _sure(answers: Answers, threshold: float | None) -> str:
    by_probability = answers.probabilities.max(axis=1) >= (threshold or np.inf)
    return f"sure {_percent(answers.sure)} (by probability alone {_percent(by_probability)})"


def _percent(marked: Mask) -> str:
    return f"{100 * marked.mean():.1f}" if len(marked) else "-"


def _range(values: list[float]) -> str:
    return f"{fmean(values):.1f} ({min(values):.1f} to {max(values):.1f})" if values else "-"


if __name__ == "__main__":
    app()
