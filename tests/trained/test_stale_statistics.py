from importlib.resources import files

import numpy as np
import pytest
import tiny

import drod

pytestmark = pytest.mark.usefixtures("no_report")


def test_a_short_run_that_scores_at_chance_names_the_setting_that_mends_it(tmp_path):
    with np.load(files("drod.data.formats") / "digits.npz") as digits:
        images, labels = digits["images"], digits["labels"]
    rows = np.concatenate([np.flatnonzero(labels == digit)[:80] for digit in (0, 1)]).reshape(2, -1)
    train, test = rows[:, :48].ravel(), rows[:, 48:].ravel()
    data = tmp_path / "two.npz"
    np.savez(data, x_train=images[train], y_train=labels[train], x_test=images[test], y_test=labels[test])
    short = tiny.TINY | {"data.tasks": 1, "model.width": 16, "train.batch": 32, "train.rounds": 15}
    short |= {"continual.method": "finetune", "continual.buffer": 0}
    stale = drod.run("demo", data=data, out=tmp_path / "stale", overrides=short)
    mended = drod.run("demo", data=data, out=tmp_path / "new", overrides=short | {"train.recalibrate": True})
    assert stale.fleet.class_il < mended.fleet.class_il - 15
    assert [warning for warning in stale.warnings if warning.endswith("Set train.recalibrate=true.")]
    assert not [warning for warning in mended.warnings if "recalibrate" in warning]
