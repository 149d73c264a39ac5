"""Turns a timm name into an ONNX file, once. Only this module needs the extra `timm`."""

import logging
import warnings
from pathlib import Path
from typing import Any

from drod._utils import machine
from drod._utils.display import Display
from drod._utils.errors import DrodError, suggestion
from drod._utils.extras import require_extra
from drod._utils.files import locked, replacing
from drod._utils.hub import REVISIONS

_OPSET = 18
_LONGEST_CONVERSION_SECONDS = 3600


def cached_file(name: str, size: int) -> Path:
    return machine.cache_folder() / "encoders" / f"{name}@{size}.onnx"


def converted(name: str, size: int, display: Display) -> Path:
    """The cached file of timm's model `name`: RGB images [N, 3, size, size] in [0, 1] to features [N, D]."""
    path = cached_file(name, size)
    if path.is_file():
        return path
    check_name(name)
    # The jobs of a sweep start together: one converts, and the others wait for its result.
    with locked(path.with_suffix(".lock"), "Wait for it.", _LONGEST_CONVERSION_SECONDS):
        if not path.is_file():
            display.note(f"Fetching {name} through timm, and converting it to ONNX. This is done once.")
            content = _exported(_pretrained(name, size), name, size)
            with replacing(path) as partial:
                partial.write_bytes(content)
    return path


def check_name(name: str) -> None:
    """Refuse a name that cannot be converted here, without using the network."""
    require_extra(
        "timm", f"Turning {name} into an ONNX file", "Or name ONNX files of your own in model.encoders."
    )
    try:
        import timm
    except (ImportError, RuntimeError, OSError) as error:
        raise DrodError(
            f"timm is installed but cannot be imported ({_first_line(error)}). "
            "Install a torchvision that matches your torch."
        ) from error
    known = timm.list_pretrained()
    if name not in known and name not in {full_name.partition(".")[0] for full_name in known}:
        raise DrodError(f"timm has no pretrained model {name}. {suggestion(name, known)}")


def _pretrained(name: str, size: int) -> Any:
    import timm

    # A transformer needs its size when it is built. Most other models take any, and refuse the argument.
    options: dict[str, Any] = {"img_size": size} if timm.get_pretrained_cfg(name).fixed_input_size else {}
    if revision := REVISIONS.get(f"timm/{name}"):
        options["pretrained_cfg_overlay"] = {"hf_hub_id": f"timm/{name}@{revision}"}
    try:
        return timm.create_model(name, pretrained=True, num_classes=0, **options).eval()
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between its versions
        raise DrodError(
            f"Cannot download or build {name} at {size} pixels ({_first_line(error)}).\n"
            f"Check the connection to huggingface.co, or copy the file {cached_file(name, size)} "
            "from a machine that has it."
        ) from error


def _exported(network: Any, name: str, size: int) -> bytes:
    import onnx
    import torch

    config = network.pretrained_cfg
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))

    class Normalised(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, images: torch.Tensor) -> Any:
            return self.network((images - mean) / std)

    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the exporter advises on packages and steps that do not apply here
    try:
        with warnings.catch_warnings(action="ignore"):
            exported = torch.onnx.export(
                Normalised().eval(),
                (torch.zeros(2, 3, size, size),),
                dynamic_shapes=({0: "N"},),
                opset_version=_OPSET,
                verbose=False,
            )
    except Exception as error:  # a model fails in its own way on a size that does not suit it
        cause = _first_line(error.__cause__ or error)
        raise DrodError(
            f"Cannot convert {name} to ONNX at {size} pixels ({cause}). Try another size or model."
        ) from error
    finally:
        logging.disable(before)
    assert exported is not None
    model = exported.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # it holds paths of this machine
    onnx.helper.set_model_props(model, {"licence": config.get("license") or ""})
    return bytes(model.SerializeToString())


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
