"""`drod predict` of one photo in a new process, against a script with only ONNX Runtime and Pillow."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import drod
from benchmarks.race import race
from benchmarks.service import copy_photos, draw_drops
from drod.cli.terminal import print_line, print_table

_SCRIPT = """
import json, sys
import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
metadata = session.get_modelmeta().custom_metadata_map
side = int(metadata["image_size"])
image = ImageOps.fit(Image.open(sys.argv[2]).convert("RGB"), (side, side))
(logits,) = session.run(None, {"images": np.float32(image).transpose(2, 0, 1)[None] / 255})
print(json.loads(metadata["classes"])[logits.argmax()])
"""
# One start is too short to be timed alone.
_STARTS = 5


def starts(*arguments: str | Path) -> Iterator[object]:
    # An installed copy has its bytecode, which a checkout writes at its first start.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    while True:
        for _ in range(_STARTS):
            subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
        yield


def compare(data: str | None, repeats: int) -> None:
    if data is None:
        print_line("Give --photos, a folder of photos, to time drod predict.")
        return
    rows, (learnt, (photo, *_)) = [], draw_drops(Path(data), later=1)
    with tempfile.TemporaryDirectory() as scratch:
        copy_photos(learnt, photos := Path(scratch, "photos"))
        tiers = drod.run("frozen", data=photos, out=(run := Path(scratch, "run"))).tiers
        for tier in range(len(tiers)):
            model = drod.export(run, out=Path(scratch, f"{tier}.onnx"), tier=tier)
            script, ours = race(
                {
                    "script": partial(starts, "-c", _SCRIPT, model.path, photo),
                    "drod": partial(starts, "-m", "drod", "predict", model.path, photo),
                },
                repeats,
            ).values()
            seconds = (f"{time.lap / _STARTS:.2f}" for time in (script, ours))
            rows.append([f"Tier {tier}, {model.file_bytes / 1e6:.0f} MB", *seconds, script.against(ours)])
    print_table(["Export of the default encoders", "The script, s", "drod, s", "Times as long"], rows)
