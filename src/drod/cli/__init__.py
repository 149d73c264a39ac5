"""The `drod` command. Each command imports what it needs when it runs, so that help is instant."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import click
import typer

from drod._utils.errors import DrodError, printable
from drod.cli import data, edits, fleet, models, serving, studies, training
from drod.cli.options import PlainCommand

USER_ERROR = DrodError.exit_status
NOT_ON_DEVICES = ("huggingface_hub", "matplotlib", "numba", "scipy", "torch")
"""The dependencies that `device/pyproject.toml` leaves out."""

_COMMANDS = (
    data.inspect,
    training.run,
    training.plan,
    training.extend,
    edits.classes,
    edits.forget,
    models.evaluate,
    models.predict,
    models.calibrate,
    models.export,
    serving.serve,
    studies.sweep,
    studies.report,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        import importlib.metadata

        print(f"drod {importlib.metadata.version('drod')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Federated continual learning on unequal devices, with nested sub-models of one network."""


def build_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """With only the command that `arguments` begin with, if any, since Typer is slow to read each one."""
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    app.callback()(_options)
    named = [command for command in _COMMANDS if command.__name__ in arguments[:1]]
    for command in named or _COMMANDS:
        app.command(cls=PlainCommand)(command)
    if not named:
        app.add_typer(fleet.app, name="fleet")
    return app


def main() -> None:
    # 2²⁰ cycles. By default OpenBLAS's threads spin for about a tenth of a second after each call.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A redirected output on Windows has a legacy encoding, and names come in any script.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = build_app(sys.argv[1:])(prog_name="drod", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = USER_ERROR
    except (DrodError, click.UsageError, OSError) as error:
        if isinstance(error, OSError) and error.filename is None:
            raise
        if isinstance(error, click.UsageError):
            message = (
                f"{error.format_message()} See `{error.ctx.command_path if error.ctx else 'drod'} --help`."
            )
        elif isinstance(error, OSError):  # merely looking at a path fails if it is too long, or closed to us
            message = f"Cannot use {error.filename}: {error.strerror}."
        else:
            message = str(error)
        print(printable(f"Error: {message}"), file=sys.stderr)
        status = error.exit_status if isinstance(error, DrodError) else USER_ERROR
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in NOT_ON_DEVICES:
            raise
        print(
            f"Error: This needs {package}, which drod's install for devices leaves out. That install has "
            "inspect; predict, evaluate and serve for ONNX files and frozen encoders; and for frozen "
            "encoders fleet client and forget.\n"
            "For all else, run pip install '.[flower,onnx]' in drod's folder.",
            file=sys.stderr,
        )
        status = USER_ERROR
    sys.exit(status)
