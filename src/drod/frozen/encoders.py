"""From an entry of `model.encoders` to a checked ONNX file in the cache, ready for the run's images."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from drod._utils import machine
from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.extras import require_extra
from drod._utils.files import as_path, replacing, write_text
from drod.frozen import from_timm
from drod.frozen.features import (
    FEATURES,
    INPUT,
    STEPS,
    Encoder,
    encoder_file,
    open_session,
    read_encoder,
)
from drod.settings.model import LARGEST_SIZE, SMALLEST_SIZE, parse_encoder

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_FILE_BYTES = 1_000_000_000

T = TypeVar("T")

# Raise this whenever the same file and sizes would be given another graph.
_VERSION = 1
_NEEDS = "An encoder takes float32 RGB images [N, 3, S, S] from 0 to 1, and gives float32 [N, features]."


def cache_folder() -> Path:
    return machine.cache_folder() / "encoders"


def is_at_hand(text: str) -> bool:
    """Whether the encoder can be prepared without a download."""
    spec = parse_encoder(text)
    return spec.is_file or from_timm.cached_file(spec.source, spec.size or 0).is_file()


def input_size(text: str) -> int:
    """The side of the images that the encoder itself takes. Nothing is downloaded."""
    spec = parse_encoder(text)
    return spec.size or _input_size(_load(_read(as_path(spec.source)), spec.source), spec.source, None)


def prepare_all(texts: Sequence[str], image_size: int, display: Display) -> tuple[Encoder, ...]:
    """Whatever can be refused without a download is refused before the first."""
    for text in texts:
        if not is_at_hand(text):
            from_timm.check_name(parse_encoder(text).source)
    prepared = {
        text: prepare(text, image_size, display) for text in sorted(texts, key=is_at_hand, reverse=True)
    }
    return tuple(prepared[text] for text in texts)


def prepare(text: str, image_size: int, display: Display) -> Encoder:
    """The encoder for images of `image_size`. Its file is then in `cache_folder`."""
    spec = parse_encoder(text)
    source = (
        as_path(spec.source) if spec.is_file else from_timm.converted(spec.source, spec.size or 0, display)
    )
    content = _read(source)
    source_sha256 = hashlib.sha256(content).hexdigest()
    recipe = hashlib.sha256(f"{_VERSION} {source_sha256} {spec.size} {image_size}".encode())
    memo = cache_folder() / f"{recipe.hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, TypeError, DrodError):  # what is damaged is built again
        known = Encoder(**json.loads(memo.read_bytes()))
        read_encoder(cache_folder(), known)
        return replace(known, name=text)
    encoder = _build(_load(content, str(source)), text, str(source), source_sha256, image_size)
    write_text(memo, json.dumps(asdict(encoder)))
    return encoder


def has_changed(encoder: Encoder) -> bool:
    """Whether the user's file that `encoder` was made from now holds something else."""
    spec = parse_encoder(encoder.name)
    if not (spec.is_file and (path := as_path(spec.source)).is_file()):
        return False
    return hashlib.sha256(_read(path)).hexdigest() != encoder.source_sha256


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DrodError(f"{path} is over {MAX_FILE_BYTES / 1e9:g} GB, the limit for an encoder.")
        return path.read_bytes()
    except OSError as error:
        raise DrodError(f"Cannot read the encoder {path}: {error.strerror}.") from error


def _load(content: bytes, path: str) -> "ModelProto":
    require_extra("onnx", "Preparing a frozen encoder")
    import onnx
    import onnx.inliner

    from drod.frozen import graphs

    model = _trying(lambda: onnx.load_model_from_string(content), f"{path} is not an ONNX file")
    if graphs.has_external_data(model):
        raise DrodError(
            f"{path} keeps its weights in other files, which an encoder may not. Save it as one file: "
            "onnx.save(onnx.load(OLD), NEW), or external_data=False in torch.onnx.export."
        )
    if model.functions:
        model = _trying(lambda: onnx.inliner.inline_local_functions(model), f"{path} is not valid ONNX")
    if foreign := graphs.foreign_operators(model):
        raise DrodError(f"{path} uses {listing(foreign)}. An encoder may use only ONNX's standard operators.")
    _trying(lambda: onnx.checker.check_model(model), f"{path} is not valid ONNX")
    return model


def _input_size(model: "ModelProto", path: str, given: int | None) -> int:
    from onnx import TensorProto

    from drod.frozen import graphs

    inputs = graphs.inputs_of(model)
    outputs = model.graph.output
    if (len(inputs), len(outputs)) != (1, 1):
        raise DrodError(f"{path} has {len(inputs)} inputs and {len(outputs)} outputs. {_NEEDS}")
    for role, value in (("input", inputs[0]), ("output", outputs[0])):
        if (kind := value.type.tensor_type.elem_type) != TensorProto.FLOAT:
            raise DrodError(f"The {role} of {path} is {TensorProto.DataType.Name(kind).lower()}. {_NEEDS}")
    shape = [max(0, dim.dim_value) for dim in inputs[0].type.tensor_type.shape.dim]
    if len(shape) != 4 or shape[1] not in (0, 3) or len({*shape[2:]} - {0}) > 1:
        raise DrodError(f"The input of {path} is [{', '.join(str(n or '?') for n in shape)}]. {_NEEDS}")
    own = int(max(shape[2:]))
    if own and given and own != given:
        raise DrodError(f"{path} takes images of {own} pixels, not {given}. Leave out @{given}.")
    if not (size := own or given):
        raise DrodError(f"{path} takes images of any size. Choose one, as in {path}@224.")
    if not SMALLEST_SIZE <= size <= LARGEST_SIZE:
        raise DrodError(
            f"{path} takes images of {size} pixels. The limits are {SMALLEST_SIZE} and {LARGEST_SIZE}."
        )
    return size


def _build(model: "ModelProto", name: str, path: str, source_sha256: str, image_size: int) -> Encoder:
    from drod.frozen import graphs

    size = _input_size(model, path, parse_encoder(name).size)
    if len(shape := model.graph.output[0].type.tensor_type.shape.dim) > 2:
        sides = [dim.dim_value for dim in shape[1:]]
        if sum(side != 1 for side in sides) > 1:
            found = ", ".join(str(side or "?") for side in sides)
            raise DrodError(f"The output of {path} is [N, {found}], so pool it inside the graph. {_NEEDS}")
    wrapped = _trying(lambda: graphs.with_resizing(model, size, image_size), f"{path} cannot be converted")
    content = wrapped.SerializeToString()
    encoder = Encoder(
        name=name,
        sha256=hashlib.sha256(content).hexdigest(),
        source_sha256=source_sha256,
        features=_probe(content, path, image_size),
        params=graphs.count_parameters(model),
        macs=graphs.count_multiply_adds(wrapped),
        file_bytes=len(content),
        licence=next((entry.value for entry in model.metadata_props if entry.key == "licence"), ""),
    )
    with replacing(encoder_file(cache_folder(), encoder)) as partial:
        partial.write_bytes(content)
    return encoder


def _probe(content: bytes, path: str, image_size: int) -> int:
    """Run the encoder on made-up images, alone and together, and return how many features it gives."""
    session = _trying(lambda: open_session(content, threads=1), f"ONNX Runtime cannot load {path}")
    rng = np.random.default_rng(0)
    images = rng.random((3, 3, image_size, image_size), np.float32) * rng.random((3, 3, 1, 1), np.float32)
    alone = _trying(lambda: session.run([FEATURES], {INPUT: images[:1]})[0], f"{path} fails on an image")
    free = "Export it for any number of images, and in evaluation mode"
    together = _trying(lambda: session.run([FEATURES], {INPUT: images})[0], f"{path} fails on a batch", free)
    if not np.isfinite(together).all():
        raise DrodError(f"{path} gives values that are not finite. {_NEEDS}")
    if together.shape != (3, alone.size) or np.abs(together[0] - alone).max() > 0.05 * STEPS:
        raise DrodError(f"What {path} gives for an image depends on the rest of the batch. {free}.")
    if (together == together[0]).all():
        raise DrodError(f"{path} gives the same features for every image. {_NEEDS}")
    return int(alone.size)


def _trying(work: Callable[[], T], fault: str, hint: str = "") -> T:
    try:
        return work()
    except Exception as error:  # both libraries raise errors of many kinds on a file that they do not like
        cause = " ".join(str(error).split())[:200]
        raise DrodError(f"{fault} ({cause}). {f'{hint}.' if hint else _NEEDS}") from error
