"""Help pages as plain text, which avoids Rich's slow import."""

import click
from typer.core import TyperCommand


class PlainCommand(TyperCommand):
    def get_help(self, ctx: click.Context) -> str:
        # Typer escapes "[required]" for Rich, even where Rich does not print it.
        return super().get_help(ctx).replace("\\[", "[")
