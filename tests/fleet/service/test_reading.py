"""A watched folder gets the same care as any other source."""

import numpy as np
import pytest
import toy_encoders as toy
from PIL import Image


def test_a_patient_keeps_a_side_and_masks_are_passed_over(frozen):
    side_of = {}
    for seed in (101, 102):
        images, labels = toy.photos(["ant", "bee"], 16, seed=seed, noise=60)
        folders = [f"{label}/P{number // 2}" for number, label in enumerate(labels)]
        files = frozen.put("hall", images, folders)
        for file in files:
            Image.fromarray(255 * np.tri(8, dtype=np.uint8)).save(file.with_stem(f"{file.stem}_mask"))
        frozen.settle()
        is_held_out = {key.hex()[:12]: held for key, _, held in frozen.learnt("hall")}
        assert len(is_held_out) == 60 + 32 * (seed - 100)
        for file, folder in zip(files, folders, strict=True):
            assert side_of.setdefault(folder, is_held_out[file.stem]) == is_held_out[file.stem]
    assert set(side_of.values()) == {False, True}


@pytest.mark.slow
def test_photos_wait_while_the_level_of_the_classes_is_in_doubt(frozen):
    frozen.drop("hall", ["ant", "bee", "cat"], 21, labels=["insect/ant", "insect/bee", "mammal/cat"])
    frozen.settle()
    assert len(frozen.learnt("hall")) == 60
    assert "data.class_level" in " ".join(frozen.notes["hall"].warnings)
    frozen.switch_on("hall", {"data.class_level": 2})
    frozen.settle()
    labels = [label for _, label, _ in frozen.learnt("hall")]
    assert (len(labels), set(labels)) == (123, {"ant", "bee", "cat", "dog"})
