from importlib.resources import files

import numpy as np
import pytest
import tiny

import drod
from drod.api import resolve_settings

pytestmark = pytest.mark.usefixtures("no_report")


def test_a_short_run_recalibrates_unless_it_is_told_not_to(tmp_path):
    with np.load(files("drod.data.formats") / "digits.npz") as digits:
        images, labels = digits["images"], digits["labels"]
    rows = np.concatenate([np.flatnonzero(labels == digit)[:80] for digit in (0, 1)]).reshape(2, -1)
    train, test = rows[:, :48].ravel(), rows[:, 48:].ravel()
    data = tmp_path / "two.npz"
    np.savez(data, x_train=images[train], y_train=labels[train], x_test=images[test], y_test=labels[test])
    short = tiny.TINY | {"data.tasks": 1, "model.width": 16, "train.batch": 32, "train.rounds": 15}
    short |= {"continual.method": "finetune", "continual.buffer": 0}
    stale = drod.run("demo", data=data, out=tmp_path / "stale", overrides=short)
    del short["train.recalibrate"]
    mended = drod.run("demo", data=data, out=tmp_path / "new", overrides=short)
    assert stale.fleet.class_il < mended.fleet.class_il - 15
    assert [warning for warning in stale.warnings if warning.endswith("Set train.recalibrate=true.")]
    assert not [warning for warning in mended.warnings if "recalibrate" in warning]
    assert drod.run("demo", data=data, out=tmp_path / "stale", overrides=short) == stale


@pytest.mark.parametrize(
    ("preset", "overrides", "has_data", "expected"),
    [
        ("paper", {}, True, False),
        ("laptop", {"data.validation": 0.1}, True, False),
        ("laptop", {"train.rounds": 8}, True, True),  # 8 rounds of 16 steps leave 0.9^(128 / 3) = 1.1%
        ("laptop", {"train.rounds": 9}, True, False),
        ("laptop", {}, False, True),
        ("demo", {}, True, True),
    ],
)
def test_only_a_schedule_that_is_known_to_be_long_enough_goes_without(preset, overrides, has_data, expected):
    settings = resolve_settings(preset, None, overrides, drod.Display(), has_data=has_data)
    assert settings.train.recalibrate == expected
