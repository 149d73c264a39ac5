"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigArgument = Annotated[
    str | None,
    typer.Argument(
        help="A preset (demo, laptop, paper) or a TOML file. Without one: demo, or settings to suit --data.",
        show_default=False,
    ),
]
RunArgument = Annotated[Path, typer.Argument(help="A finished run's folder.", show_default=False)]
DataOption = Annotated[
    str | None, typer.Option("--data", metavar="SOURCE", help="cifar100, cifar10, digits, or a path.")
]
OutOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="The run's folder. The default is one under runs/."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as train.rounds=5. Repeatable."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
