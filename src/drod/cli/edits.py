"""`drod classes` and `drod forget`."""

from pathlib import Path
from typing import Annotated

import typer

import drod
from drod._utils.errors import DrodError, listing
from drod.cli.models import PluginOption
from drod.cli.terminal import print_line
from drod.cli.training import resumable

NewRunOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="If the target is a run: a folder for the new one."),
]


def classes(
    target: Annotated[
        Path, typer.Argument(help="The folder of a server with --watch, or a run.", show_default=False)
    ],
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Repeatable. Renaming two classes to one name merges them."),
    ] = None,
    retire: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A class that is no answer any more. Repeatable.")
    ] = None,
    out: NewRunOption = None,
    plugins: PluginOption = None,
) -> None:
    """Rename, merge and retire classes. Folders with the former names go on working."""
    with resumable() as terminal:
        left = drod.classes(
            target,
            rename=_renames(rename or []),
            retire=retire or (),
            out=out,
            plugins=plugins or (),
            display=terminal,
        )
    subject = f"{out} has" if out else "The server's next version will have"
    print_line(f"{subject} these classes: {listing(left)}.")


def forget(
    target: Annotated[Path, typer.Argument(help="A client's folder, or a run.", show_default=False)],
    photos: Annotated[list[Path], typer.Argument(help="Files, or folders of them.", show_default=False)],
    out: NewRunOption = None,
    now: Annotated[
        bool,
        typer.Option(
            "--now",
            help="Under secure aggregation, do not wait for a total to hide them. The server then learns "
            "their features, their classes and their client.",
        ),
    ] = False,
    plugins: PluginOption = None,
) -> None:
    """Take photos out of the model, the records, the caches and the kept versions."""
    with resumable() as terminal:
        forgotten = drod.forget(target, photos, out=out, now=now, plugins=plugins or (), display=terminal)
    print_line(f"Photos forgotten: {forgotten.photos:,}.")
    for sentence in (*forgotten.done, *forgotten.limits):
        print_line(sentence)


def _renames(typed: list[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in typed:
        # A name may have an equals sign of its own, which is then written twice.
        old, *new = (part.replace("\0", "=") for part in pair.replace("==", "\0").split("="))
        if len(new) != 1 or not old:
            raise DrodError(f"--rename takes OLD=NEW, not {pair!r}. Write an = inside a name as ==.")
        if old in renames:
            raise DrodError(f"{old} is named twice. Give each class one edit.")
        renames[old] = new[0]
    return renames
