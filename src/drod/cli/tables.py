"""Prints the commands' results to the terminal."""

import math
from collections.abc import Sequence

from rich.filesize import decimal

from drod._utils.errors import listing
from drod.cli.terminal import print_line, print_table
from drod.deploy.return_types import Evaluation, Export
from drod.results.labels import compared_images, few_images_note, interval_text, sure_figures_note
from drod.results.metrics import mean, percent, percent_interval
from drod.results.schema import Extension, Probabilities, Results, Scores, TierPlan

# Classes count as uneven when the largest has this many times the scored images of the smallest.
_UNEVEN = 1.5
_WEAKEST_SHOWN = 10


def print_results(results: Results) -> None:
    tiers, counts = results.tiers, results.tiers[0].test_images
    headers = ["Tier", "Budget", "Clients", "Parameters", "Class-IL", "Task-IL", "Forgetting"]
    rows = [
        [str(index), f"{tier.budget:g}", str(tier.clients), f"{tier.params:,}", *_scores(tier)]
        for index, tier in enumerate(tiers)
    ]
    rows.append(["Fleet", "", str(sum(tier.clients for tier in tiers)), "", *_scores(results.fleet)])
    if results.config.calibrates:
        _print_accuracy(results)
    elif max(counts) > _UNEVEN * min(counts):
        for header, field in (("Per image", "accuracy_per_image"), ("Per class", "accuracy_per_class")):
            headers.append(header)
            values = [getattr(tier, field) for tier in tiers]
            for row, value in zip(rows, [*values, mean(values)], strict=True):
                row.append(_percent(value))
    print_table(headers, rows)
    if results.forgetting_note:
        print_line(results.forgetting_note)
    if results.fleet.average_incremental is not None:
        print_line(f"Average incremental accuracy: {results.fleet.average_incremental:.1f}.")
    if results.simulated_seconds:
        print_line(f"Simulated time: {results.simulated_seconds[-1]:,.1f} s.")
    if (spread := results.clients) and len(spread.accuracies) > 1:
        print_line(
            f"Accuracy over the clients: {spread.lowest:.1f} to {spread.highest:.1f}, sd {spread.sd:.1f}."
        )
    if tiers[0].probabilities:
        print_line("")
        print_sureness([tier.probabilities for tier in tiers if tier.probabilities], results.scored_on)
    if results.extension:
        _print_old_and_new(results.extension)
    print_line(f"Percentages on the {results.scored_on} split, after {results.seconds.total:,.0f} s.")


def _print_accuracy(results: Results) -> None:
    print_table(
        ["Tier", "Per image", "95% interval", "Per class"],
        (
            [
                str(index),
                _percent(tier.accuracy_per_image),
                interval_text(tier.accuracy_interval),
                _percent(tier.accuracy_per_class),
            ]
            for index, tier in enumerate(results.tiers)
        ),
    )
    print_line("")


def print_plan(tiers: Sequence[TierPlan]) -> None:
    (_print_encoders if tiers[0].encoder else _print_shapes)(tiers)
    print_line("")
    _print_needs(tiers)


def _print_encoders(tiers: Sequence[TierPlan]) -> None:
    print_table(
        ["Tier", "Encoder", "Licence"],
        ([str(i), tier.encoder or "", tier.licence or "-"] for i, tier in enumerate(tiers)),
    )
    print_line("")
    print_table(
        ["Tier", "Clients", "Features", "Multiply-adds", "Parameters"],
        (
            [
                str(index),
                *(
                    "-" if n is None else f"{n:,}"
                    for n in (tier.clients, tier.features, tier.macs, tier.params)
                ),
            ]
            for index, tier in enumerate(tiers)
        ),
    )


def _print_shapes(tiers: Sequence[TierPlan]) -> None:
    print_table(
        ["Tier", "Budget", "Clients", "s", "b", "Multiply-adds", "Off target", "Parameters", "Off target"],
        (
            [
                str(index),
                f"{tier.budget:g}",
                str(tier.clients),
                f"{tier.shortcut_ratio:.2f}",
                f"{tier.branch_ratio:.2f}",
                f"{tier.macs:,}",
                _off_target(tier.macs, tier.target_macs),
                f"{tier.params:,}",
                _off_target(tier.params, tier.target_params),
            ]
            for index, tier in enumerate(tiers)
        ),
    )
    print_line("")
    print_table(
        ["Tier", "Stream by stage", "Hidden by block", "Exits after", "Image side", "Matched"],
        (
            [
                str(index),
                *map(_spaced, (tier.stream, tier.hidden, tier.exits)),
                str(tier.side or "whole"),
                "yes" if tier.matched else "no",
            ]
            for index, tier in enumerate(tiers)
        ),
    )


def print_evaluation(evaluation: Evaluation) -> None:
    tiers, images = evaluation.tiers, evaluation.images
    print_table(
        ["Tier", "Per image", "95% interval", "Per class", "Sure", "Right when sure", "Unknown"],
        (
            [
                str(index),
                _percent(tier.accuracy_per_image),
                interval_text(tier.interval),
                _percent(tier.accuracy_per_class),
                _share(tier.sure, sum(images)),
                _share(tier.sure_hits, tier.sure or 0),
                _share(tier.unknown, sum(images)),
            ]
            for index, tier in enumerate(tiers, evaluation.first_tier)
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
        ["Weakest classes", "Images", *(f"Tier {evaluation.first_tier + i}" for i in range(len(tiers)))],
        (
            [evaluation.classes[label], f"{images[label]:,}", *(f"{value:.1f}" for value in by_class[label])]
            for label in weakest
        ),
    )
    print_line(f"Percentages on {sum(images):,} images, choosing among {len(images):,} classes.")
    if note := few_images_note(evaluation.classes, images):
        print_line(note)


def print_export(export: Export) -> None:
    print_line(
        f"Wrote {export.path}, {_size_text(export.file_bytes)}. It agrees with the original on "
        f"{export.agreement:.1f}% of {export.images:,} images, with logits at most "
        f"{export.largest_difference:.2g} apart."
    )
    if export.accuracy is not None and export.original_accuracy is not None:
        print_line(
            f"Accuracy per image: {export.accuracy:.1f}%, against the original's "
            f"{export.original_accuracy:.1f}% ({export.accuracy - export.original_accuracy:+z.1f})."
        )
    order = listing(f"{index} {name}" for index, name in enumerate(export.classes))
    print_line(f"The logits are in this order of classes: {order}. The file's metadata lists them.")


def _off_target(cost: int | None, target: int | None) -> str:
    return f"{cost / target - 1:+z.2%}" if cost and target else "-"


def print_sureness(tiers: Sequence[Probabilities], scored_on: str = "") -> None:
    rows = []
    for index, own in enumerate(tiers):
        sure, error = own.sure(), own.calibration_error
        threshold = "-" if own.threshold is None else f"{own.threshold:.2f}"
        rows.append(
            [
                str(index),
                "-" if error is None else f"{error:.3f}",
                threshold if own.calibrated else "uncalibrated",
                _percent(percent(sure.images, own.images_from[0]) if own.calibrated else None),
                _percent(percent(sure.hits, sure.images)),
                interval_text(percent_interval(sure.hits, sure.images)),
                _share(None if own.likeness is None else own.unknown, own.images_from[0]),
            ]
        )
    headers = ["Tier", "Calibration error", "Threshold", "Sure", "Right when sure", "95% interval", "Unknown"]
    print_table(headers, rows)
    if note := sure_figures_note(tiers, scored_on):
        print_line(note)


def _share(count: int | None, total: int) -> str:
    return _percent(None if count is None else percent(count, total))


def _size_text(count: int | None) -> str:
    return "-" if count is None else decimal(count)


def _print_needs(tiers: Sequence[TierPlan]) -> None:
    headers = ["Tier", "File", "Training memory", "Whole process", "Traffic per round"]
    rows = [
        [
            str(index),
            *map(
                _size_text, (tier.file_bytes, tier.training_bytes, tier.process_bytes, tier.bytes_per_round)
            ),
        ]
        for index, tier in enumerate(tiers)
    ]
    if tiers[-1].latency_ms is not None:
        headers.append("Latency")
        rows = [
            [*row, f"{tier.latency_ms:.2f} ms" if tier.latency_ms else "-"]
            for row, tier in zip(rows, tiers, strict=True)
        ]
    print_table(headers, rows)


def _print_old_and_new(extension: Extension) -> None:
    print_line("")
    print_table(
        ["Tier", "Old classes before", "Old classes now", "New classes"],
        (
            [str(index), *map(_percent, (tier.before, tier.old, tier.new))]
            for index, tier in enumerate(extension.tiers)
        ),
    )
    print_line(compared_images(extension))


def _scores(scores: Scores) -> list[str]:
    return [_percent(value) for value in (scores.class_il, scores.task_il, scores.forgetting)]


def _percent(value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else f"{value:z.1f}"


def _spaced(numbers: Sequence[int]) -> str:
    return " ".join(map(str, numbers))
