"""`drod calibrate`: a copy of a finished model, with its rules fitted to labelled photos from the field."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import make_folder, move_into_place, write_text
from drod.answers.calibration import FEWEST_IMAGES, fit_warnings, probabilities_of
from drod.answers.evidence import Labelled
from drod.answers.field import fit_to_field
from drod.answers.rule import Rule
from drod.data.checks.copies import is_among, near_copy_sets
from drod.data.dataset import Integers
from drod.data.digests import digests
from drod.deploy.samples import Sample, labelled_sample
from drod.exchange.payload import prefixed
from drod.learners import open_model
from drod.results.schema import RESULTS_FILE, Probabilities, Results, read_results
from drod.runs import ENCODERS_FOLDER, MODEL_FILE
from drod.runs.array_file import read_arrays, read_header, write_arrays
from drod.runs.held_out import read_seen
from drod.runs.model import chunks, joined, model_file

_MOST_IMAGES = 20_000


def calibrate_run(
    run: Path, source: str, out: Path, label_column: str, aim: float | None, display: Display
) -> tuple[Probabilities, ...]:
    """Returns each tier's figures on the photos of `source`."""
    _check_arguments(run, out, aim)
    model = open_model(run)
    results = read_results(run) if (run / RESULTS_FILE).is_file() else None
    sample = labelled_sample(run, model, source, label_column, display)
    rows, labels = _fresh_photos(run, source, sample, display)
    keys = np.concatenate(list(map(digests, chunks(sample.images, rows))))
    rules = []
    figures = []
    with display.progress("Calibrating tier", model.tiers) as advance:
        for tier in map(model.tier, range(model.tiers)):
            earlier = tier.rule
            own_aim = (
                results.config.model.sure_accuracy
                if results and not earlier.checks
                else earlier.calibration.aim
            )
            photos = Labelled(joined(map(tier.outputs, chunks(sample.images, rows))), labels, keys)
            rule, evidence = fit_to_field(earlier, photos, aim or own_aim, tier.rule_from)
            rules.append(rule)
            figures.append(probabilities_of(rule.calibration, evidence.known, evidence.unknown))
            advance("")
    warnings = [
        *fit_warnings(rules, model.first_tier),
        *_missing_class_warnings(rules, labels, model.classes),
    ]
    _write(run, out, rules, results and _with_figures(results, figures, warnings))
    for warning in warnings:
        display.warn(warning)
    display.note(f"The calibrated model is in {out}.")
    return tuple(figures)


def _check_arguments(run: Path, out: Path, aim: float | None) -> None:
    if os.path.lexists(out):
        raise DrodError(f"{out} exists already. Remove it, or name another folder with --out.")
    if out.resolve().is_relative_to(run.resolve()):
        raise DrodError(f"Calibrating leaves {run} as it is, so --out must be a folder outside it.")
    if aim is not None and not 0 < aim <= 1:
        raise DrodError(f"--sure-accuracy is a share above 0 and up to 1, such as 0.9, and not {aim:g}.")


def _fresh_photos(run: Path, source: str, sample: Sample, display: Display) -> tuple[Integers, Integers]:
    """The rows and labels of the photos that the run did not learn, with one of each set of near-copies."""
    assert sample.labels is not None
    assert sample.signatures is not None
    places = np.sort(np.unique(near_copy_sets(sample.signatures), return_index=True)[1])
    if seen := read_seen(model_file(run).parent):
        places = places[~is_among(sample.signatures[places], seen.trained)]
    if left_out := len(sample.rows) - len(places):
        display.note(f"{left_out:,} images are left out, as copies of each other or of training images.")
    if len(places) < FEWEST_IMAGES:
        raise DrodError(
            f"Calibrating takes {FEWEST_IMAGES} different images that the model has not learnt from, and "
            f"{source} has {len(places)}. A few hundred give a threshold that is of use."
        )
    places = np.sort(np.random.default_rng(0).permutation(places)[:_MOST_IMAGES])
    return sample.rows[places], sample.labels[places]


def _missing_class_warnings(rules: Sequence[Rule], labels: Integers, classes: Sequence[str]) -> list[str]:
    if not (absent := np.setdiff1d(np.arange(len(classes)), labels).tolist()):
        return []
    warning = (
        f"There is no photo of {listing(classes[label] for label in absent)}, so the aim may not hold where "
        "those classes appear."
    )
    lacks_means = any(
        rule.means is not None and not rule.means[:, absent].any(axis=0).all() for rule in rules
    )
    return [
        warning
        + " Where the model has no mean for such a class, it calls those images unknown." * lacks_means
    ]


def _with_figures(results: Results, figures: Sequence[Probabilities], warnings: Sequence[str]) -> Results:
    """The warnings about the earlier rules give way to those about the new ones."""
    tiers = (
        tier.model_copy(update={"probabilities": own})
        for tier, own in zip(results.tiers, figures, strict=True)
    )
    kept = (warning for warning in results.warnings if "drod calibrate" not in warning)
    return results.model_copy(update={"tiers": tuple(tiers), "warnings": (*kept, *warnings)})


def _write(run: Path, out: Path, rules: Sequence[Rule], results: Results | None) -> None:
    """A run's folder is copied whole. A client's holds its key, so only the model is copied from that."""
    path = model_file(run)
    make_folder(out.parent)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name[:100]}-") as scratch:
        copy = Path(scratch, "run")
        if results:
            from drod.results.run_report import write_run_report

            shutil.copytree(run, copy)
            write_run_report(copy, results)
            write_text(copy / RESULTS_FILE, results.model_dump_json(indent=1) + "\n")
        elif (encoders := path.with_name(ENCODERS_FOLDER)).is_dir():
            shutil.copytree(encoders, copy / ENCODERS_FOLDER)
        # Both learners keep a tier's rule under the same names.
        header, arrays = read_arrays(path, read_header(path)["format"], "Restore it from a copy.")
        for tier, rule in enumerate(rules):
            arrays |= prefixed(str(tier), rule.to_arrays())
        write_arrays(copy / MODEL_FILE, header.pop("format"), header, arrays)
        move_into_place(copy, out)
