"""The HTTP interface: `/predict`, `/healthz` and `/metrics`."""

import importlib.metadata
import json
import time
from dataclasses import asdict

from anyio import CapacityLimiter, to_thread
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect

from drod._utils.machine import usable_cores
from drod.data.catalog import Encoded
from drod.data.dataset import Fault
from drod.data.pixels import UnreadableError
from drod.deploy.predictor import ModelWatch
from drod.deploy.return_types import Prediction
from drod.serving.frames import FrameKeeper
from drod.serving.guard import Guard
from drod.serving.metrics import Metrics

MAX_BODY_BYTES = 32 * 2**20

_NO_MODEL = "There is no model yet."
_TOO_LARGE = f"The body is over {MAX_BODY_BYTES >> 20} MiB, which is the limit."
_IMAGE_BODY = {"required": True, "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
_REFUSALS: dict[int | str, dict[str, str]] = {
    413: {"description": "The body, or the image in it, is too large."},
    415: {"description": "The body is not an image."},
    503: {"description": _NO_MODEL},
}


def make_app(model: ModelWatch, token: str | None, frames: FrameKeeper | None = None) -> FastAPI:
    # FastAPI's own pages of documentation would load scripts from the internet.
    app = FastAPI(title="drod", version=importlib.metadata.version("drod"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, token=token)
    metrics = Metrics()
    # More images at once would be no quicker, and each can take gigabytes to decode.
    workers = CapacityLimiter(usable_cores())

    def answer(content: bytes) -> Prediction:
        start = time.perf_counter()
        if not (tier := model.current()):
            raise HTTPException(503, _NO_MODEL)
        try:
            prediction, _, _ = tier.examine(Encoded("body", content))
        except UnreadableError as error:
            if error.fault == Fault.TOO_LARGE:
                raise HTTPException(413, f"The image is {error.fault}.") from error
            raise HTTPException(415, "Send one image file as the whole body, and not in a form.") from error
        metrics.count_answer(prediction, time.perf_counter() - start)
        return prediction

    @app.post(
        "/predict", response_model=Prediction, responses=_REFUSALS, openapi_extra={"requestBody": _IMAGE_BODY}
    )
    async def predict(request: Request) -> Response:
        """Classify the image file that is the body."""
        try:
            content = await read_body(request)
            prediction = await to_thread.run_sync(answer, content, limiter=workers)
        except HTTPException as refusal:
            metrics.count_refusal(refusal.status_code)
            raise
        keeping = BackgroundTask(frames.keep, content) if frames and not prediction.sure else None
        return Response(json.dumps(asdict(prediction)), media_type="application/json", background=keeping)

    @app.get("/healthz", responses={503: _REFUSALS[503]})
    def health() -> Response:
        """Whether `/predict` can answer, and with which of the fleet's versions. This needs no token."""
        if not (tier := model.current()):
            raise HTTPException(503, _NO_MODEL)
        return JSONResponse({"status": "ok", "version": tier.version})

    @app.get("/metrics", response_class=Response)
    def prometheus_metrics() -> Response:
        """Answers by class and certainty, in Prometheus's text format."""
        return Response(metrics.text(model.current()), media_type=CONTENT_TYPE_LATEST)

    return app


async def read_body(request: Request) -> bytes:
    """Refuses as soon as the body is known to be too large."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, _TOO_LARGE)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
    except ClientDisconnect as error:
        raise HTTPException(400, "The body was cut short.") from error
    return bytes(body)
