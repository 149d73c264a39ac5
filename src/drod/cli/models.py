"""`drod predict`, `drod evaluate`, `drod calibrate` and `drod export`."""

import atexit
import gc
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import drod
from drod._utils.errors import printable
from drod.cli.options import JsonOption, RunArgument
from drod.cli.terminal import Terminal
from drod.deploy.return_types import Prediction

ModelArgument = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="A run's folder, a client's folder or an exported ONNX file."),
]
TierOption = Annotated[int, typer.Option(metavar="N", help="The tier to use. 0 is the largest.")]
LabelledOption = Annotated[
    str | None,
    typer.Option("--data", metavar="SOURCE", help="Labelled images. The default is the run's held-out ones."),
]
LabelColumnOption = Annotated[
    str, typer.Option(metavar="NAME", help="Where a manifest or Parquet file has its labels, if in doubt.")
]
PluginOption = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="FILE", help="The plugin that has the run's backbone, if one does."),
]


def predict(
    run: ModelArgument,
    images: Annotated[
        list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders of them.")
    ],
    tier: TierOption = 0,
    plugins: PluginOption = None,
    as_json: JsonOption = False,
) -> None:
    """Predict the class of each image, with its probability."""
    if not plugins:  # Python's last search for garbage is slow, and only a plugin's open files could need it
        atexit.register(gc.freeze)
    predictions = drod.predict(run, images, tier=tier, plugins=plugins or (), display=Terminal())
    if as_json:
        print(json.dumps([asdict(prediction) for prediction in predictions], default=str))
    else:
        _print_predictions(predictions)


def _print_predictions(predictions: Sequence[Prediction]) -> None:
    """Print one line for each image. A table would have to lay out all of them first."""
    labels = ["unknown" if one.unknown else one.label for one in predictions]
    width = max(map(len, labels))
    for one, label in zip(predictions, labels, strict=True):
        probability = "-" if one.unknown else f"{one.probability:.1%}"
        others = one.likeliest if one.unknown else one.likeliest[1:]
        notes = ["not sure"] * (one.sure is False) + [f"{own.label} {own.probability:.1%}" for own in others]
        line = f"{probability:>6}  {label:{width}}  {one.path}" + f"  ({', '.join(notes)})" * bool(notes)
        print(printable(line).replace("\n", "\\n"))


def evaluate(
    run: ModelArgument,
    data: LabelledOption = None,
    label_column: LabelColumnOption = "",
    plugins: PluginOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score each tier on labelled images, and show the weakest classes."""
    from drod.cli.tables import print_evaluation

    evaluation = drod.evaluate(
        run, data=data, label_column=label_column, plugins=plugins or (), display=Terminal()
    )
    if as_json:
        print(json.dumps(asdict(evaluation)))
    else:
        print_evaluation(evaluation)


def calibrate(
    run: RunArgument,
    data: Annotated[
        str,
        typer.Option(metavar="SOURCE", help="Labelled photos from the field, which the run did not learn."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the new run. It must not exist.")],
    sure_accuracy: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Of sure answers that should be right. The default is the run's."),
    ] = None,
    label_column: LabelColumnOption = "",
    plugins: PluginOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit the probabilities, and which answers are sure or unknown, to photos from the field."""
    from drod.cli.tables import print_sureness

    tiers = drod.calibrate(
        run,
        data=data,
        out=out,
        sure_accuracy=sure_accuracy,
        label_column=label_column,
        plugins=plugins or (),
        display=Terminal(),
    )
    if as_json:
        print(json.dumps([tier.model_dump() for tier in tiers]))
    else:
        print_sureness(tiers)


def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write. It must not exist.")],
    tier: TierOption = 0,
    kind: Annotated[
        str | None,
        typer.Option("--format", metavar="onnx|pt2", help="The default follows FILE's ending, or is onnx."),
    ] = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise an ONNX model, and measure the change in accuracy.")
    ] = False,
    data: LabelledOption = None,
    label_column: LabelColumnOption = "",
    plugins: PluginOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write one tier as a small model that runs without drod, and check it against the original."""
    from drod.cli.tables import print_export

    written = drod.export(
        run,
        out=out,
        tier=tier,
        format=kind,
        int8=int8,
        data=data,
        label_column=label_column,
        plugins=plugins or (),
        display=Terminal(),
    )
    if as_json:
        print(json.dumps(asdict(written), default=str))
    else:
        print_export(written)
