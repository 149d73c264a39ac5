"""The commands of `drod fleet` that look at a server with `--watch`, or give it orders."""

import json
from pathlib import Path
from typing import Annotated

import typer

from drod._utils.errors import listing
from drod.cli.options import JsonOption
from drod.cli.terminal import print_line, print_table

FolderArgument = Annotated[
    Path, typer.Argument(help="The server's folder, or its --out.", show_default=False)
]
BatchesArgument = Annotated[
    list[int] | None, typer.Argument(help="Numbers of batches, from status.", show_default=False)
]


def status(folder: FolderArgument, as_json: JsonOption = False) -> None:
    """Show the version in service, the devices, accuracy over versions, and the gate's decisions."""
    from drod import fleet
    from drod.fleet.service.tables import headline, status_tables, summary

    found = fleet.status(folder)
    if as_json:
        print(json.dumps(found.model_dump(mode="json")))
        return
    print_line(f"{headline(found)}. {summary(found)}")
    for warning in found.warnings:
        print_line(f"Warning: {warning}")
    for step in found.next_steps:
        print_line(f"{step.reason}:\n  {step.command}")
    for table in status_tables(found):
        print_line(f"\n{table.title}")
        print_table(table.headers, table.rows, table.text_columns)


def rollback(
    folder: FolderArgument,
    version: Annotated[
        int | None, typer.Argument(help="The default is the one before the present.", show_default=False)
    ] = None,
) -> None:
    """Return every device to an earlier version. The batches that came after it are set aside."""
    from drod import fleet

    print_line(
        f"Version {fleet.rollback(folder, version)} is in service, and each device gets it when it next "
        "hears from the server. `drod fleet status` lists the batches that are set aside."
    )


def retry(
    folder: FolderArgument,
    batches: BatchesArgument = None,
    force: Annotated[bool, typer.Option("--force", help="Put it in service whatever the gate says.")] = False,
) -> None:
    """Try batches that are held or set aside again, without the photos that were moved or deleted since."""
    from drod import fleet

    fleet.retry(folder, *batches or [], force=force)
    print_line(f"Batch {listing(batches or [])} is tried again as soon as its site is connected.")


def discard(folder: FolderArgument, batches: BatchesArgument = None) -> None:
    """Give up on batches that are held or set aside. No file is deleted."""
    from drod import fleet
    from drod._utils.files import as_path
    from drod.fleet.service.record import ServiceFolder

    fleet.discard(folder, *batches or [])
    record = ServiceFolder.find(as_path(folder)).read()
    numbers = sorted({other for number in batches or [] for other in record.summed_with(number)})
    then = "" if record.privacy.adds_noise else " A photo of it is learnt only if it changes class."
    print_line(f"Batch {listing(numbers)} is discarded.{then}")


def remove(
    folder: FolderArgument,
    batches: BatchesArgument = None,
    sites: Annotated[
        list[str] | None, typer.Option("--site", metavar="NAME", help="All of a site's batches. Repeatable.")
    ] = None,
) -> None:
    """Take learnt batches out of a model of frozen encoders, exactly. The versions that have them go too."""
    from drod import fleet

    numbers = fleet.remove(folder, *batches or [], sites=sites or ())
    print_line(
        f"The server makes a version without batch {listing(numbers)} as soon as it has the sites for that."
    )
