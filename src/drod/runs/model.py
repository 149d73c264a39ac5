"""A finished run's model as `predict`, `evaluate` and `export` use it, whichever learner made it."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from drod._utils.errors import DrodError
from drod._utils.files import Source
from drod.answers.output import Outputs
from drod.data.dataset import Images, Integers
from drod.privacy.fixed_point import Arrays
from drod.runs import MODEL_FILE

if TYPE_CHECKING:
    from drod.answers.rule import Rule

Floats = NDArray[np.float32]

_PIXELS_PER_BATCH = 2**16
_BATCHES_PER_CHUNK = 32


class Tier(Protocol):
    rule: "Rule"

    def outputs(self, images: Images, cache: bool = True) -> Outputs:
        """Of uint8 [N, S, S, 3]. With `cache`, work may be kept on disk for the next time."""

    def rule_from(self, features: Floats, labels: Integers) -> "Rule":
        """An uncalibrated one with the class means of some images, for a stored model that lacks them."""

    def write(
        self, path: Path, kind: str, metadata: dict[str, str], int8: Iterator[Floats] | None
    ) -> Callable[[Floats], Floats]:
        """Export it with its rule, in int8 if that has example inputs. Returns the file as a function."""


class Description(Protocol):
    """What a model takes and gives."""

    classes: tuple[str, ...]
    image_size: int
    resize: str
    intensity_range: tuple[float, ...]
    tiers: int
    first_tier: int
    """The number of its first tier. A client's folder has one tier, under its number in the fleet."""


class Model(Description, Protocol):
    def tier(self, index: int) -> Tier: ...

    def tier_arrays(self, index: int) -> Arrays:
        """One tier, as a real client is sent it."""

    def encoder_files(self, index: int) -> list[Path]:
        """The ONNX files that a tier is made of, and that its clients have already."""

    def check_format(self, kind: str) -> None:
        """Raise if it cannot be exported as `kind` here."""


def joined(batches: Iterable[Outputs]) -> Outputs:
    return Outputs(*map(np.concatenate, zip(*batches, strict=True)))


def load_backbones(plugins: Source | Iterable[Source]) -> None:
    """Import the plugins that a user names, since a model opens only if its backbone is registered."""
    for plugin in [plugins] if isinstance(plugins, str | os.PathLike) else plugins:
        from drod.methods.plugins import load_plugin

        load_plugin(os.fspath(plugin))


def model_file(run: Path) -> Path:
    """`run` is a run's folder or a client's, or the model's file itself."""
    # Unlike Path's own, this test does not raise for a name that is too long.
    if not (path := next(filter(os.path.isfile, (run / MODEL_FILE, run)), None)):
        raise DrodError(f"{run} is not a finished run: it has no {MODEL_FILE}.")
    return path


def tier_of(model: Model, index: int) -> Tier:
    return model.tier(tier_index(model, index))


def tier_index(model: Description, index: int) -> int:
    """`index` is as a user gives it. For a client's folder or an export, 0 stands for its own tier too."""
    if model.first_tier:
        if index not in (0, model.first_tier):
            raise DrodError(
                f"There is no tier {index} here. This model has only its own, {model.first_tier}."
            )
        return 0
    if index not in range(model.tiers):
        raise DrodError(f"There is no tier {index}. This run has tiers 0, the largest, to {model.tiers - 1}.")
    return index


def as_input(images: Images) -> Floats:
    """uint8 [N, S, S, 3] to [N, 3, S, S] in [0, 1]."""
    return np.divide(images.transpose(0, 3, 1, 2), np.float32(255), dtype=np.float32, order="C")


def input_batches(images: Images, rows: Integers | None = None) -> Iterator[Floats]:
    """Yield `rows` (default: all) of uint8 `images` [N, S, S, 3] as batches [n, 3, S, S] in [0, 1]."""
    return map(as_input, chunks(images, np.arange(len(images)) if rows is None else rows, batches=1))


def chunks(images: Images, rows: Integers, batches: int = _BATCHES_PER_CHUNK) -> Iterator[Images]:
    """Yield `images[rows]` in parts that are small enough to hold in memory."""
    length = batches * max(1, _PIXELS_PER_BATCH // images.shape[1] ** 2)
    return (images[rows[start : start + length]] for start in range(0, len(rows), length))
