"""Walks through a protobuf message, such as an ONNX model."""

from collections.abc import Iterator
from typing import Any


def parts(message: Any) -> Iterator[Any]:
    """A protobuf message and all those inside it, so that no subgraph or attribute is overlooked."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None:
            value = getattr(message, field.name)
            if not hasattr(value, "DESCRIPTOR"):
                for inner in value:
                    yield from parts(inner)
            elif message.HasField(field.name):
                yield from parts(value)
