"""Names the kinds of data that drod does not read, so that a refusal gives the true reason."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_CONVERT = "Save them as PNG or TIFF images, in a folder for each class."
_SLICES = "Save the slices as PNG or TIFF images, in CLASS/PATIENT folders."
_ARRAYS = "Save the images and labels with np.savez, or pass them to drod in Python."
# What such files are, with their suffixes and the way on.
_KINDS = {
    "medical scans in DICOM": ("dcm dicom ima", _SLICES),
    "medical scans in NIfTI": ("nii nii.gz", _SLICES),
    "medical volumes": ("mha mhd nrrd mgz", _SLICES),
    "whole-slide images": ("svs ndpi mrxs scn", "Cut them into tiles, in CLASS/SLIDE folders."),
    "a microscope's own files": ("czi nd2 lif lsm oib", _CONVERT),
    "scientific rasters": ("fits fit nc hdr exr", _CONVERT),
    "a camera's raw files": ("dng cr2 cr3 nef arw orf raf rw2", "Export them as JPEG."),
    "videos": ("mp4 mov avi mkv webm mpg wmv", "Save their frames as images, in CLASS/VIDEO folders."),
    "sound recordings": ("wav mp3 flac ogg", "Save their spectrograms as images."),
    "documents or drawings": ("pdf svg eps psd", _CONVERT),
    "single NumPy arrays": ("npy", _ARRAYS),
    "arrays of another library": ("h5 hdf5 mat pt pkl tfrecord tfrecords tfrec arrow mdb rec", _ARRAYS),
}
_KIND_OF = {suffix: kind for kind, (suffixes, _) in _KINDS.items() for suffix in suffixes.split()}
# What the start of one image's annotation file looks like.
_BOXES = {
    ".txt": ("YOLO", re.compile(rb"\A\s*\d+(\s+[01]?\.\d+(e-\d+)?|\s+[01]\b){4}")),
    ".xml": ("Pascal VOC", re.compile(rb"<bndbox>")),
    ".json": ("LabelMe", re.compile(rb'"shapes"\s*:')),
}
_SAMPLE = 16
_HEAD_BYTES = 4096


def unread_formats(files: Sequence[Path]) -> tuple[int, str]:
    """Of the commonest foreign kind among `files`: how many there are, and two sentences on them."""
    kinds = {path: kind for path in files if (kind := _kind(path))}
    if not kinds:
        return 0, ""
    ((kind, count),) = Counter(kinds.values()).most_common(1)
    example = next(path.name for path, own in kinds.items() if own == kind)
    return count, f"Files such as {example} are {kind}, which drod does not read. {_KINDS[kind][1]}"


def detection_boxes(files: Sequence[Path], images: Sequence[Path]) -> str:
    """Two sentences, if most of `images` have a file of boxes among `files`."""
    stems = {image.stem for image in images}
    for suffix, (name, pattern) in _BOXES.items():
        own = [path for path in files if path.suffix.casefold() == suffix and path.stem in stems]
        sample = own[:: len(own) // _SAMPLE + 1]
        if 2 * len(own) >= len(stems) and any(pattern.search(_head(path)) for path in sample):
            return (
                f"Files such as {own[0].name} hold {name} boxes or outlines for object detection, which drod "
                "does not read. It learns one class for each image, so crop the objects into class folders."
            )
    return ""


def _kind(path: Path) -> str | None:
    suffix = "".join(path.suffixes[-2:] if path.suffix == ".gz" else path.suffixes[-1:])[1:].casefold()
    # Scanners name their files by numbers alone.
    if not suffix.strip("0123456789") and _head(path)[128:132] == b"DICM":
        suffix = "dcm"
    return _KIND_OF.get(suffix)


def _head(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_HEAD_BYTES)
    return b""
