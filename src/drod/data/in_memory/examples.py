"""Reads images and labels in the forms that NumPy and PyTorch programs hold them in."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from drod._utils.errors import DrodError, listing
from drod.data.formats import arrays
from drod.data.names import tidy
from drod.data.pixels import from_pillow

_SAMPLE = 64
_KEYS = {
    "image": ("image", "img", "pixel_values", "x"),
    "label": ("label", "labels", "fine_label", "target", "y"),
}
_FORMS = "Pass a tuple (images, labels), or a Dataset whose items are (image, label)."


def as_array(values: Any) -> NDArray[Any]:
    """From an array, a tensor on any device, a list, or a column of a table."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values
        return np.asarray(values.numpy())
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object):
        items = [as_array(one) if hasattr(one, "detach") else one for one in values]
        # NumPy would turn a missing label among texts into the text "nan".
        is_mixed = len({isinstance(one, str) for one in items}) > 1
        try:
            return np.array(items, object if is_mixed else None)
        except ValueError:  # of unequal lengths, which the caller refuses along with other objects
            return np.full(len(items), None)
    return np.asarray(values)


class Examples:
    """A tuple (images, labels), or a dataset with a length. `name` is what messages call it."""

    def __init__(self, data: Any, name: str) -> None:
        self.name, self.class_names = name, _class_names(data)
        self._items, self._labels = data, None
        if isinstance(data, str | os.PathLike):
            raise DrodError(f"{name} is a path, which cannot be mixed with data in memory. {_FORMS}")
        if hasattr(data, "batch_sampler"):
            raise DrodError(f"{name} is a DataLoader. Pass its .dataset, since drod makes its own batches.")
        if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise DrodError(f"{name} cannot be indexed. {_FORMS} For a stream, pass list({name}).")
        if hasattr(data, "shape") and hasattr(data, "dtype"):
            raise DrodError(f"{name} is one array, without labels. {_FORMS}")
        if isinstance(data, tuple | list) and len(data) == 2 and not _is_item(data[0]):
            self._items, self._labels = data
            self._check_arrays()

    def __len__(self) -> int:
        return len(self._items)

    @cached_property
    def sample(self) -> list[NDArray[Any]]:
        """Some images, from all over."""
        rows = np.unique(np.linspace(0, len(self) - 1, min(len(self), _SAMPLE)).astype(int)).tolist()
        images = [self._item(row)[0] for row in rows]
        for row, image in zip(rows[:16], images, strict=False):
            if image.tobytes() != self._item(row)[0].tobytes():
                raise DrodError(
                    f"{self.name} gives another image each time, so a run could not be resumed. "
                    "Remove its random transforms: drod crops and flips by data.crop_padding and data.flip."
                )
        return images

    def read(self, classes: Sequence[str]) -> Iterator[tuple[NDArray[Any], str]]:
        """Each image as [H, W, C], with its class. Numbered labels index `classes`, if there are any."""
        given = self._labels
        names = None if given is None else arrays.label_names(as_array(given), classes, f"{self.name}[1]")
        for row in range(len(self)):
            image, label = self._item(row)
            if names is None:
                label = as_array([label] * 2)  # alone, a one-hot row would read as a column of labels
                yield image, arrays.label_names(label, classes, f"The label of {self.name}[{row}]")[0]
            else:
                yield image, names[row]

    def _check_arrays(self) -> None:
        images, labels = self._items, self._labels
        if labels is None or not (hasattr(images, "__len__") and hasattr(labels, "__len__")):
            raise DrodError(f"{self.name} is not a dataset. {_FORMS}")
        if (isinstance(images, tuple) and len(images) == 2) or (len(labels) and _is_item(next(iter(labels)))):
            raise DrodError(f"{self.name} holds two datasets. Pass one as data and the other as test.")
        if hasattr(images, "shape") and len(images.shape) > 1:
            _require_clear_axes(tuple(images.shape[1:]), f"Each image of {self.name}")
            self._items = arrays.channels_last(as_array(images), len(labels), f"{self.name}[0]")
        elif len(images) != len(labels):
            raise DrodError(f"{self.name} has {len(images):,} images for {len(labels):,} labels.")
        else:
            self._items = list(images)

    def _item(self, row: int) -> tuple[NDArray[Any], Any]:
        name = f"{self.name}[{row}]"
        try:
            item = self._items[row]
        except Exception as error:  # the user's own code
            raise DrodError(f"Reading {name} raised {type(error).__name__}: {error}") from error
        if self._labels is not None:
            is_laid_out = isinstance(self._items, np.ndarray)
            return item if is_laid_out else pixels_of(item, f"Image {row} of {self.name}"), None
        if isinstance(item, Mapping):
            item = [item[_key(item, kind, name)] for kind in _KEYS]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise DrodError(
                f"{name} is of the type {type(item).__name__}, and has no label. {_FORMS} "
                "Datasets for several clients go in a dictionary, by name."
            )
        return pixels_of(item[0], f"The image of {name}"), item[1]


def _is_item(value: Any) -> bool:
    """Whether `value` is one image with its label."""
    if isinstance(value, tuple) and len(value) >= 2:
        is_image = isinstance(value[0], Image.Image) or len(getattr(value[0], "shape", ())) in (2, 3)
        return is_image and (isinstance(value[1], str) or as_array(value[1]).size == 1)
    return isinstance(value, Mapping)


def _key(item: Mapping[Any, Any], kind: str, name: str) -> str:
    if len(found := [key for key in _KEYS[kind] if key in item]) != 1:
        raise DrodError(
            f"{name} has the keys {listing(item)}. "
            f"Its {kind} must be under exactly one of: {listing(_KEYS[kind])}."
        )
    return found[0]


def pixels_of(image: Any, name: str) -> NDArray[Any]:
    """[H, W, C], in the type that it came in."""
    if isinstance(image, Image.Image):
        try:
            return np.atleast_3d(from_pillow(image))
        except OSError as error:
            raise DrodError(f"{name} cannot be decoded: {error}.") from error
    if isinstance(image, str | os.PathLike):
        raise DrodError(f"{name} is a path. For files, pass their folder or a table of labels as data.")
    if (array := as_array(image)).ndim not in (2, 3):
        raise DrodError(f"{name} has the shape {array.shape}. Give it as H×W, H×W×C or C×H×W.")
    _require_clear_axes(array.shape, name)
    return np.asarray(arrays.channels_last(array[None], 1, name)[0])


def _require_clear_axes(shape: tuple[int, ...], name: str) -> None:
    if len(shape) == 3 and shape[0] in (1, 3) and shape[2] in (1, 3):
        raise DrodError(f"{name} has the shape {shape}, so its channels could be first or last. Enlarge it.")


def _class_names(data: Any) -> list[str]:
    """Those of a torchvision or Hugging Face dataset, also through a `Subset` or a `ConcatDataset`."""
    if hasattr(data, "indices") and hasattr(data, "dataset"):
        return _class_names(data.dataset)
    if isinstance(parts := getattr(data, "datasets", None), list):
        if len(found := {tuple(_class_names(part)) for part in parts}) > 1:
            raise DrodError(
                "The parts of this ConcatDataset number their classes differently. "
                "Pass them in a dictionary, or give them the same classes."
            )
        return list(found.pop())
    if getattr(data, "target_transform", None):  # its labels need no longer index its classes
        return []
    features = getattr(data, "features", None)
    columns = [features.get(key) for key in _KEYS["label"]] if isinstance(features, Mapping) else []
    for names in (getattr(data, "classes", None), *(getattr(column, "names", None) for column in columns)):
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            tidied = list(map(tidy, names))
            return tidied if all(tidied) and len(set(tidied)) == len(tidied) else []
    return []
