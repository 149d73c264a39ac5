"""The arguments and the help format that the commands share."""

from pathlib import Path
from typing import Annotated, Any

import click
import typer

ConfigArgument = Annotated[
    str | None,
    typer.Argument(
        help="demo, frozen, laptop, paper or a TOML file. Without one: demo, or settings to suit --data.",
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


def parse_set(assignments: list[str] | None) -> dict[str, Any]:
    from drod.settings.keys import parse_assignments

    return parse_assignments(assignments or [])


class PlainCommand(typer.core.TyperCommand):
    """Help as plain text, which avoids Rich's slow import."""

    def get_help(self, ctx: click.Context) -> str:
        # Typer escapes "[required]" for Rich, even where Rich does not print it.
        return super().get_help(ctx).replace("\\[", "[")
