"""The images for evaluating and checking a model: the user's, or the run's held-out ones."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import as_path
from drod.data import Labelled, load_labelled
from drod.data.checks.copies import is_among
from drod.data.dataset import Images, Integers, Signatures
from drod.data.names import known_spellings
from drod.runs import CONFIG_FILE
from drod.runs.held_out import has_held_out, read_held_out, read_seen
from drod.runs.model import Description
from drod.settings import load_settings
from drod.settings.data import DataSettings


@dataclass(frozen=True, eq=False)
class Sample:
    images: Images
    rows: Integers
    """Which of `images` belong to the sample."""
    labels: Integers | None
    """For each of `rows`, the index of its class among the model's outputs."""
    unknown_classes: dict[str, int] = field(default_factory=dict)
    trained_images: int = 0
    warnings: tuple[str, ...] = ()
    signatures: Signatures | None = None
    """One for each of `rows`, if the images came from a source."""


def labelled_sample(
    run: Path, trained: Description, source: str | None, label_column: str, display: Display
) -> Sample:
    if source is None:
        if not has_held_out(run):
            raise DrodError(f"{run} comes with no held-out images. Name labelled ones with --data.")
        images, labels, *_ = read_held_out(run)
        display.note(f"Scoring the run's {len(labels):,} held-out images.")
        return Sample(images, np.arange(len(labels)), labels)

    if not source:
        raise DrodError("--data is empty. Name labelled images, or leave it out to use the held-out ones.")
    data = _read(run, trained, source, label_column, display)
    indices = _head_indices(data.classes, trained.classes)
    if (indices < 0).all():
        raise DrodError(
            f"The model knows none of the classes in {source}: {listing(data.classes)}.\n"
            f"Name them as it does: {listing(trained.classes)}."
        )
    display.note(data.note)
    counts = np.bincount(data.labels).tolist()
    unknown = {
        name: count for name, count, index in zip(data.classes, counts, indices, strict=True) if index < 0
    }
    warnings = list(data.warnings)
    if unknown:
        warnings.append(
            f"{sum(unknown.values()):,} images are left out, since the model has not learned their "
            f"classes: {listing(unknown)}."
        )
    rows = np.flatnonzero(indices[data.labels] >= 0)
    rows, trained_images, of_training = _without_trained(run, source, data, rows)
    for warning in (warnings := warnings + of_training):
        display.warn(warning)
    return Sample(
        data.images,
        rows,
        indices[data.labels[rows]],
        unknown,
        trained_images,
        tuple(warnings),
        data.signatures[rows],
    )


def _read(run: Path, trained: Description, source: str, label_column: str, display: Display) -> Labelled:
    """Read `source` with the layout and the columns that the run was given, if it has them."""
    plain = DataSettings.model_validate(
        {
            "source": source,
            "label_column": label_column,
            "resize": trained.resize,
            "image_size": trained.image_size,
            "intensity_range": trained.intensity_range,
        }
    )
    stored = data_settings(run)
    own = {"label_column": label_column or stored.label_column, "path_column": stored.path_column}
    own |= stored.model_dump(include={"layout", "class_level"})
    lenient = plain.model_copy(update={"max_skipped": stored.max_skipped})
    if (as_in_run := lenient.model_copy(update=own)) != lenient:
        with suppress(DrodError):
            data = load_labelled(as_in_run, display, trained.classes)
            if (_head_indices(data.classes, trained.classes) >= 0).any():
                return data
    return load_labelled(lenient, display, trained.classes)


def data_settings(run: Path) -> DataSettings:
    """The run's own, or the defaults for a model's file alone."""
    with suppress(DrodError):
        return load_settings(run / CONFIG_FILE).data
    return DataSettings()


def _without_trained(
    run: Path, source: str, data: Labelled, rows: Integers
) -> tuple[Integers, int, list[str]]:
    """The `rows` to score, how many of them the run trained on, and a warning of those."""
    if not (seen := read_seen(run if run.is_dir() else run.parent)):
        if data.is_test_split or as_path(source).resolve() != as_path(data_settings(run).source).resolve():
            return rows, 0, []
        return (
            rows,
            0,
            [f"The run trained on most images of {source}, so the score is too high. Leave --data out."],
        )
    signatures = data.signatures[rows]
    is_trained = is_among(signatures, seen.trained)
    if not data.is_test_split:  # what the run itself held out stays in
        is_trained &= ~np.isin(signatures["key"], seen.scored["key"]) | np.isin(
            signatures["key"], seen.trained["key"]
        )
    if not (count := int(is_trained.sum())):
        return rows, 0, []
    named = ", ".join(map(data.name_of, rows[is_trained][:3].tolist()))
    fault = (
        f"The run trained on {count:,} of these {len(rows):,} images, or on copies of them, such as {named}."
    )
    if data.is_test_split or is_trained.all():
        return rows, count, [f"{fault} They are scored as given, so the score is too high."]
    return rows[~is_trained], count, [f"{fault} They are left out of the score."]


def noise_sample(image_size: int) -> Sample:
    """Sixteen random images without labels, for checking that two models compute the same function."""
    images = np.random.default_rng(0).integers(0, 256, (16, image_size, image_size, 3), dtype=np.uint8)
    return Sample(images, np.arange(len(images)), labels=None)


def _head_indices(names: tuple[str, ...], head: tuple[str, ...]) -> Integers:
    """The index of each of `names` among the model's classes, or −1."""
    index_of = {name: index for index, name in enumerate(head)}
    spelled = known_spellings(names, head)
    return np.array([index_of.get(spelled[name], -1) for name in names], np.int64)
