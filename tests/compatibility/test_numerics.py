"""The released arithmetic and held-out images. A change that means to alter one records it again."""

import pytest
from compatibility import numerics
from compatibility.support import released, tiny_run

PINNED = released("numerics")

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize("name", PINNED["first_steps"])
def test_the_first_steps_give_the_released_weights(name, tmp_path, monkeypatch):
    # The released shapes, which miss their budgets by more than is now allowed in a network this narrow.
    monkeypatch.setattr("drod.methods.geometry.allowance._PAPERS_LEEWAY", 1)
    tiny_run(tmp_path / "run", numerics.FIRST_STEPS[name])
    assert numerics.sketch(tmp_path / "run") == numerics.close_to(PINNED["first_steps"][name])


def test_a_rate_that_is_2_percent_off_is_outside_the_tolerance(tmp_path):
    overrides = numerics.FIRST_STEPS["default"]
    tiny_run(tmp_path / "run", overrides | {"train.lr": 1.02 * overrides["train.lr"]})
    assert numerics.sketch(tmp_path / "run") != numerics.close_to(PINNED["first_steps"]["default"])


@pytest.mark.parametrize("name", PINNED["held_out"])
def test_the_same_digits_are_held_out(name, tmp_path):
    assert numerics.held_out_digits(tmp_path / "run", name) == PINNED["held_out"][name]
