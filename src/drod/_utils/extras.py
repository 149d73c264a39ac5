"""The check that an optional part of drod is installed."""

import importlib.util

from drod._utils.errors import DrodError

MODULES = {
    "flower": ("flwr", "httpx", "tenacity"),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "onnxruntime": ("onnxruntime",),
    "parquet": ("pyarrow",),
    "privacy": ("opendp",),
    "ray": ("ray",),
    "serve": ("fastapi", "onnxruntime", "prometheus_client", "uvicorn"),
    "tensorboard": ("tensorboard",),
    "timm": ("timm", "onnxscript"),
}
"""The modules that show each extra to be installed."""


def require_extra(extra: str, needed_for: str, hint: str = "") -> None:
    """Raise unless `extra` is installed, without importing it. `needed_for` and `hint` frame the message."""
    if all(importlib.util.find_spec(module) for module in MODULES[extra]):
        return
    # The light client has extras of its own, and the full install would add PyTorch to it.
    is_light = extra in ("parquet", "privacy") and not importlib.util.find_spec("torch")
    project = "./device" if is_light else "."
    command = f"pip install '{project}[{extra}]'"
    raise DrodError(f"{needed_for} needs drod's extra {extra}: {command} in drod's folder. {hint}".rstrip())
