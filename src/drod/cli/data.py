"""`drod inspect`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import drod
from drod._utils.errors import listing
from drod.cli.options import JsonOption, SetOption
from drod.cli.terminal import Terminal, print_line, print_table

if TYPE_CHECKING:
    from drod.data.inspection import Inspection

_MOST_ROWS = 200


def inspect(
    source: Annotated[str, typer.Argument(help="Labelled images, as --data takes them.", show_default=False)],
    config: Annotated[
        str | None,
        typer.Option("--config", metavar="CONFIG", help="A preset or a TOML file. The default suits SOURCE."),
    ] = None,
    assignments: SetOption = None,
    page: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write an HTML page with thumbnails of each class."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show how data will be read, and what may be wrong with it, without training."""
    from drod.settings.keys import parse_assignments

    terminal, overrides = Terminal(), parse_assignments(assignments or [])
    found = drod.inspect(source, config=config, overrides=overrides, page=page, display=terminal)
    if as_json:
        print(json.dumps(asdict(found)))
    else:
        _print(found)
    if page:
        terminal.note(f"Wrote {page}.")


def _print(found: "Inspection") -> None:
    def setting(name: str) -> str:
        value = found.settings[key := f"data.{name}"]
        return f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"

    def counted(counts: dict[str, int]) -> str:
        return listing(f"{name} ({count:,})" for name, count in counts.items())

    sizes = ", ".join(f"{name} {width}×{height}" for name, (width, height) in found.sizes.items())
    shaping = [
        "image_size",
        "resize",
        "flip",
        *["intensity_range"] * bool(found.settings["data.intensity_range"]),
    ]
    origin = "the source's own" if found.has_test_split else "held out by drod"
    copies = (
        f"{sum(map(len, found.copies)):,} images in {len(found.copies):,} sets, "
        f"{found.copies_across_splits:,} across the splits, "
        f"{found.copies_across_labels:,} under another label"
    )
    facts = {
        "Source": found.source,
        "Layout": f"{found.layout} [{setting('layout')}]",
        "Splits": f"{found.splits['train']:,} training and {found.splits['test']:,} test images, {origin}",
        "Sites": f"{counted(found.sites)} [data.partition=natural makes them the clients]"
        if found.sites
        else "none",
        "Tasks": counted(found.tasks),
        "Sizes": f"{sizes} [{', '.join(map(setting, shaping))}]",
        "Unreadable": f"{listing(found.unreadable) or 'none'} [{setting('max_skipped')}]",
        "Copies": f"{copies if found.copies else 'none'} [{setting('near_copies')}]",
    }
    print_line("".join(f"{title:<12}{text}\n" for title, text in facts.items() if text))
    rows = [[listing([name]), f"{own['train']:,}", f"{own['test']:,}"] for name, own in found.classes.items()]
    print_table([f"{len(rows):,} classes", "Training", "Test"], rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        print_line(f"…and {len(rows) - _MOST_ROWS:,} more, which --json lists.")
    warnings = [f"Warning: {warning}" for warning in found.warnings] or ["No warnings."]
    print_line("\n".join(["", *found.notes, *warnings]))
