"""What `predict`, `evaluate` and `export` return."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Candidate:
    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    path: Path | None
    """None for an image that was given in memory."""
    label: str
    """The likeliest class, even if the image is `unknown`."""
    probability: float
    """The softmax of the label's logit, from 0 to 1."""
    sure: bool | None = None
    """Whether that reaches the tier's threshold, and the image is not unknown. None if uncalibrated."""
    unknown: bool | None = None
    """Whether the image is unlike its likeliest class. None if the model is uncalibrated."""
    likeliest: tuple[Candidate, ...] = ()
    """The three likeliest classes, beginning with `label`."""


@dataclass(frozen=True)
class TierEvaluation:
    accuracy_per_image: float
    accuracy_per_class: float
    hits: tuple[int, ...]
    """Correct predictions for each class, in the order of `Evaluation.classes`."""
    interval: tuple[float, float] = (0, 100)
    """The 95% confidence interval of `accuracy_per_image`."""
    sure: int | None = None
    """How many answers were sure. This and the next two are None if the tier is uncalibrated."""
    sure_hits: int | None = None
    unknown: int | None = None
    """How many of the images it called unknown, though they are of its classes."""


@dataclass(frozen=True)
class Evaluation:
    """Accuracies are in percent, choosing among all of the model's classes."""

    classes: tuple[str, ...]
    """The model's class names, in the order of its outputs."""
    images: tuple[int, ...]
    """The number of images scored for each class."""
    unknown_classes: dict[str, int]
    """Labels that the model has no output for, and their numbers of images. These count in no accuracy."""
    tiers: tuple[TierEvaluation, ...]
    trained_images: int = 0
    """How many of the given images the run trained on, or on copies of. `warnings` says if they count."""
    warnings: tuple[str, ...] = ()
    first_tier: int = 0
    """The number of `tiers[0]`. On a client's folder, that is the client's tier in the fleet."""


@dataclass(frozen=True)
class Export:
    """A written file, and how it compared with the tier that it came from."""

    path: Path
    file_bytes: int
    images: int
    """The number of images on which the file and the tier were compared."""
    agreement: float
    """The percentage of those images on which both predict the same class."""
    largest_difference: float
    """The largest absolute difference between their logits."""
    accuracy: float | None
    """The file's accuracy per image, in percent. None if there were no labelled images."""
    original_accuracy: float | None
    threshold: float | None = None
    """The file's own. None if no answer of the file is sure."""
    classes: tuple[str, ...] = ()
    """In the order of the file's logits."""
