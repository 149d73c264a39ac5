"""What `predict`, `evaluate` and `export` show a person."""

from collections.abc import Sequence

from drod.cli.tables import size_text
from drod.cli.terminal import print_line, print_table, printable
from drod.deploy.return_types import Evaluation, Export, Prediction

_WEAKEST_SHOWN = 10


def print_predictions(predictions: Sequence[Prediction]) -> None:
    """A line for each image, since a table would have to lay out all of them first."""
    width = max(len(prediction.label) for prediction in predictions)
    for one in predictions:
        line = f"{one.probability:6.1%}  {one.label:{width}}  {one.path}"
        print(printable(line).replace("\n", "\\n"))


def print_evaluation(evaluation: Evaluation) -> None:
    tiers, images = evaluation.tiers, evaluation.images
    print_table(
        ["Tier", "Per image", "Per class"],
        (
            [str(index), f"{tier.accuracy_per_image:.1f}", f"{tier.accuracy_per_class:.1f}"]
            for index, tier in enumerate(tiers)
        ),
    )
    by_class = {
        label: [100 * tier.hits[label] / count for tier in tiers]
        for label, count in enumerate(images)
        if count
    }
    weakest = sorted(by_class, key=lambda label: sum(by_class[label]))[:_WEAKEST_SHOWN]
    print_line("")
    print_table(
        ["Weakest classes", "Images", *(f"Tier {index}" for index in range(len(tiers)))],
        (
            [evaluation.classes[label], f"{images[label]:,}", *(f"{value:.1f}" for value in by_class[label])]
            for label in weakest
        ),
    )
    print_line(f"Percentages on {sum(images):,} images, choosing among {len(images):,} classes.")


def print_export(export: Export) -> None:
    print_line(
        f"Wrote {export.path}, {size_text(export.file_bytes)}. It agrees with the original on "
        f"{export.agreement:.1f}% of {export.images:,} images, with logits at most "
        f"{export.largest_difference:.2g} apart."
    )
    if export.accuracy is not None and export.original_accuracy is not None:
        print_line(
            f"Accuracy per image: {export.accuracy:.1f}%, against the original's "
            f"{export.original_accuracy:.1f}% ({export.accuracy - export.original_accuracy:+z.1f})."
        )
