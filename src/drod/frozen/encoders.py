"""From an entry of `model.encoders` to a checked ONNX file in the cache, ready for the run's images."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from drod._utils import machine
from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.extras import require_extra
from drod._utils.files import as_path, replacing, write_text
from drod._utils.onnx_session import FEATURES, INPUT, open_session
from drod._utils.sizes import LARGEST_SIZE, SMALLEST_SIZE
from drod.frozen import from_timm
from drod.frozen.features import (
    STEPS,
    Encoder,
    encoder_file,
    read_encoder,
)
from drod.settings.model import parse_encoder

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_FILE_BYTES = 1_000_000_000

T = TypeVar("T")

# Raise this whenever the same file and sizes would be given another graph.
_VERSION = 2
_NEEDS = "An encoder takes square images, as [N, 3, S, S] or [N, S, S, 3], and gives [N, features]."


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
    encoder = _build(_load(content, str(source)), text, str(source), source_sha256, image_size, display)
    write_text(memo, json.dumps(asdict(encoder)))
    return encoder


def has_changed(encoder: Encoder) -> bool:
    """Whether the user's file that `encoder` was made from now holds something else."""
    spec = parse_encoder(encoder.name)
    if not (spec.is_file and (path := as_path(spec.source)).is_file()):
        return False
    return hashlib.sha256(_read(path)).hexdigest() != encoder.source_sha256


def _read(path: Path) -> bytes:
    """The encoder as one file, with the weights that it keeps beside it."""
    try:
        _require_small(path, [path])
        content = path.read_bytes()
        return _with_weights(content, path) if b"location" in content else content
    except OSError as error:
        raise DrodError(f"Cannot read the encoder {error.filename or path}: {error.strerror}.") from error


def _require_small(path: Path, files: Iterable[Path]) -> None:
    if sum(file.stat().st_size for file in files) > MAX_FILE_BYTES:
        raise DrodError(f"{path} is over {MAX_FILE_BYTES / 1e9:g} GB, the limit for an encoder.")


def _with_weights(content: bytes, path: Path) -> bytes:
    require_extra("onnx", "Preparing a frozen encoder")
    import onnx

    from drod.frozen import graphs

    model = _trying(lambda: onnx.load_model_from_string(content), f"{path} is not an ONNX file")
    if not (locations := graphs.external_files(model)):
        return content
    if strays := [
        name for name in locations if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts
    ]:
        raise DrodError(f"{path} keeps weights in {listing(strays)}. They must lie in its own folder.")
    _require_small(path, [path, *(path.parent / name for name in locations)])
    hint = "Export it again"
    _trying(lambda: onnx.load_external_data_for_model(model, str(path.parent)), f"{path} lacks weights", hint)
    return bytes(model.SerializeToString())


def _load(content: bytes, path: str) -> "ModelProto":
    require_extra("onnx", "Preparing a frozen encoder")
    import onnx
    import onnx.inliner

    from drod.frozen import graphs

    model = _trying(lambda: onnx.load_model_from_string(content), f"{path} is not an ONNX file")
    if graphs.external_files(model):
        raise DrodError(f"{path} keeps weights where drod cannot load them. Save it as one file.")
    if model.functions:
        model = _trying(lambda: onnx.inliner.inline_local_functions(model), f"{path} is not valid ONNX")
    if foreign := graphs.foreign_operators(model):
        raise DrodError(f"{path} uses {listing(foreign)}. An encoder may use only ONNX's standard operators.")
    _trying(lambda: onnx.checker.check_model(model), f"{path} is not valid ONNX")
    return model


def _input_size(model: "ModelProto", path: str, given: int | None) -> int:
    from onnx import TensorProto

    from drod.frozen import adapting, graphs

    if len(inputs := graphs.inputs_of(model)) != 1 or not model.graph.output:
        raise DrodError(f"{path} has {len(inputs)} inputs and {len(model.graph.output)} outputs. {_NEEDS}")
    if (kind := inputs[0].type.tensor_type.elem_type) not in adapting.PIXEL_TYPES:
        raise DrodError(f"The input of {path} is {TensorProto.DataType.Name(kind).lower()}. {_NEEDS}")
    shape = adapting.input_shape(model)
    if len(shape) != 4 or shape[1] not in (0, 1, 3) or len({*shape[2:]} - {0}) > 1:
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


def _build(
    model: "ModelProto", name: str, path: str, source_sha256: str, image_size: int, display: Display
) -> Encoder:
    from drod.frozen import adapting, graphs

    size, params = _input_size(model, path, parse_encoder(name).size), graphs.count_parameters(model)
    changes: list[str] = []
    if parse_encoder(name).is_file:  # timm's are converted into the right form
        changes = _trying(lambda: adapting.adapt(model, size), f"{path} fails on an image")

    def wrap(inner: "ModelProto") -> tuple[bytes, int]:
        """The file, and how many features it gives."""
        content = _trying(
            lambda: graphs.with_resizing(inner, size, image_size), f"{path} cannot be converted"
        )
        return (file := content.SerializeToString()), _probe(file, path, image_size)

    try:
        content, features = wrap(model)
    except DrodError:
        if adapting.input_shape(model)[0] != 1:
            raise
        try:
            content, features = wrap(adapting.with_free_batch(model))
        except DrodError:
            content, features = wrap(adapting.in_a_loop(model, size))
        changes.append("it was exported for one image at a time")
    if changes:
        display.note(f"{path} is adapted: {'; '.join(changes)}.")
    encoder = Encoder(
        name=name,
        sha256=hashlib.sha256(content).hexdigest(),
        source_sha256=source_sha256,
        features=features,
        params=params,
        macs=graphs.count_multiply_adds(graphs.with_resizing(model, size, image_size)),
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
