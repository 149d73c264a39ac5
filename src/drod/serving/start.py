"""Checks the options of `drod serve`, and runs the server until it is stopped."""

import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.files import locked
from drod.data.decode import quiet_pillow
from drod.deploy.predictor import ModelWatch
from drod.deploy.samples import data_settings
from drod.serving.app import make_app
from drod.serving.folder import list_photos
from drod.serving.frames import FrameKeeper
from drod.serving.guard import is_loopback
from drod.serving.labelling import Labelling
from drod.serving.survey import Survey

_TOKEN = re.compile(r"[A-Za-z0-9._~-]{16,200}")
_LOCK_FILE = ".drod-labelling.lock"
# Each may hold a body in memory.
_MOST_CONNECTIONS = 128


def serve(
    model: Path,
    tier: int,
    host: str,
    port: int,
    token: str | None,
    photos: Path | None,
    keep_unsure: int,
    display: Display,
) -> None:
    _check_token(token, host)
    with open_app(model, tier, token, photos, keep_unsure, display) as app, _listen(host, port) as listener:
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        display.note(f"POST images to {address}/predict.")
        if photos:
            display.note(f"The labelling page is at {address}/{'?token=TOKEN' if token else ''}")
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, ws="none", limit_concurrency=_MOST_CONNECTIONS
        )
        with quiet_pillow():
            uvicorn.Server(config).run([listener])


@contextmanager
def open_app(
    model: Path, tier: int, token: str | None, photos: Path | None, keep_unsure: int, display: Display
) -> Iterator[FastAPI]:
    if keep_unsure and not photos:
        raise DrodError("--keep-unsure needs --photos, the folder in which to keep the frames.")
    if photos and not photos.is_dir():
        raise DrodError(f"{photos} is not a folder. Give --photos a folder, which may be empty.")
    # A fleet's client has no model until people have labelled some photos.
    watch = ModelWatch(model, tier, display, may_wait=bool(photos) or model.is_dir())
    app = make_app(
        watch, token, FrameKeeper(photos, keep_unsure, display) if photos and keep_unsure else None
    )
    with ExitStack() as stack:
        if photos:
            stack.enter_context(locked(photos / _LOCK_FILE, "Only one drod serve can label a folder."))
            survey = Survey(list_photos(photos, data_settings(model)), watch, display)
            app.include_router(Labelling(survey, model).router())
            stack.enter_context(survey.running())
        yield app


def _check_token(token: str | None, host: str) -> None:
    example = f"Set DROD_TOKEN or --token to a secret, such as {secrets.token_urlsafe(18)}"
    if token is None and not is_loopback(host):
        raise DrodError(f"Other machines can reach {host}, so the server needs a token. {example}")
    if token is not None and not _TOKEN.fullmatch(token):
        raise DrodError(f"A token has 16 to 200 letters, digits or any of ._~-. {example}")


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise DrodError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from error
    # Connections inherit this. Without it, a reply's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
