"""`drod serve`."""

from pathlib import Path
from typing import Annotated

import typer

from drod._utils.extras import require_extra
from drod.cli.models import ModelArgument, PluginOption, TierOption
from drod.cli.terminal import Terminal


def serve(
    model: ModelArgument,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Any but loopback needs a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None, typer.Option(metavar="SECRET", envvar="DROD_TOKEN", help="What each request must bring.")
    ] = None,
    photos: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Serve a page for labelling the photos in FOLDER.")
    ] = None,
    keep_unsure: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, help="Keep up to N frames without a sure answer, in FOLDER/unsorted."
        ),
    ] = 0,
    tier: TierOption = 0,
    plugins: PluginOption = None,
) -> None:
    """Answer POST /predict over HTTP, and take up each new version of the model."""
    require_extra("serve", "drod serve")
    from drod._utils.files import as_path
    from drod.runs.model import load_backbones
    from drod.serving import start

    load_backbones(plugins or ())
    start.serve(as_path(model), tier, host, port, token, photos and as_path(photos), keep_unsure, Terminal())
