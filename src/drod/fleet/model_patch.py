"""A tier's `model.onnx` as the server built it, less the bytes that are in the client's encoder files."""

import hashlib
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from drod._utils.files import replacing
from drod._utils.protobuf import parts
from drod.exchange.messages import BadMessage
from drod.privacy.fixed_point import Arrays
from drod.runs.metadata_file import metadata_path

_SHORTEST_COPY = 256
_CHUNK_BYTES = 2**20
_LITERAL = -1


def make_patch(export: Path, encoders: Sequence[Path]) -> Arrays:
    """`pieces` [N, 3] has a source, an offset and a length. A source is one of `files`, or the `literal`."""
    import onnx

    model = export.read_bytes()
    copies = []
    for source, path in enumerate(encoders):
        content = path.read_bytes()
        here = 0
        there = 0
        for tensor in parts(onnx.load_model_from_string(content)):
            if isinstance(tensor, onnx.TensorProto) and len(raw := tensor.raw_data) >= _SHORTEST_COPY:
                # Both files mostly keep the tensors in one order, so each search goes on from the last.
                here = _find(model, raw, here)
                there = _find(content, raw, there)
                if here >= 0:
                    copies.append((here, source, there, len(raw)))
                    here = here + len(raw)
                    there = there + len(raw)
    pieces = []
    literal = bytearray()
    done = 0
    for start, source, offset, length in [*sorted(copies), (len(model), _LITERAL, 0, 0)]:
        if start >= done:
            pieces += [(_LITERAL, len(literal), start - done), (source, offset, length)]
            literal += model[done:start]
            done = start + length
    return {
        "pieces": np.array(pieces, np.int64),
        "files": np.frombuffer(" ".join(path.name for path in encoders).encode(), np.uint8),
        "literal": np.frombuffer(zlib.compress(literal), np.uint8),
        "metadata": np.frombuffer(metadata_path(export).read_bytes(), np.uint8),
        "sha256": np.frombuffer(hashlib.sha256(model).digest(), np.uint8),
    }


def apply_patch(patch: Arrays, encoders: Path, out: Path) -> None:
    """Replace `out` atomically, and only with the very file that the server built."""
    digest = hashlib.sha256()
    with replacing(out) as partial, partial.open("wb") as file:
        for chunk in _chunks(patch, encoders):
            digest.update(chunk)
            file.write(chunk)
        if digest.digest() != patch["sha256"].tobytes():
            raise BadMessage("holds a model that does not have its own hash")
        partial.chmod(0o644)  # for the device's own programs, once the folder is opened to them
        _replace_metadata(patch, out)


def _replace_metadata(patch: Arrays, out: Path) -> None:
    if "metadata" not in patch:  # of a version that drod 0.1 made
        metadata_path(out).unlink(missing_ok=True)
        return
    with replacing(metadata_path(out)) as partial:
        partial.write_bytes(patch["metadata"].tobytes())
        partial.chmod(0o644)


def _find(content: bytes, part: bytes, start: int) -> int:
    return found if (found := content.find(part, max(0, start))) >= 0 else content.find(part)


def _chunks(patch: Arrays, encoders: Path) -> Iterator[bytes]:
    literal = zlib.decompress(patch["literal"].tobytes())
    names = re.findall(r"[0-9a-f]+\.onnx", patch["files"].tobytes().decode())
    for source, offset, length in patch["pieces"].tolist():
        if source == _LITERAL:
            yield literal[offset : offset + length]
            continue
        with (encoders / names[source]).open("rb") as file:
            file.seek(offset)
            for start in range(0, length, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, length - start))
