from dataclasses import replace

import numpy as np
import pytest
from data.samples import split_of
from hypothesis import given, strategies as st

from drod.data.holdout import hold_out


def test_the_share_is_met_and_purposes_are_independent():
    split = split_of([0] * 5000)
    test, validation = hold_out(split, 0.2, "test"), hold_out(split, 0.2, "validation")
    assert test.mean() == pytest.approx(0.2, abs=0.02)
    assert (test & validation).mean() == pytest.approx(0.04, abs=0.01)


def test_images_keep_their_side_as_a_dataset_grows():
    small, grown = (hold_out(split_of(np.arange(count) % 3), 0.2, "test") for count in (150, 900))
    assert grown[:150].tolist() == small.tolist()


def test_copies_of_an_image_stay_together():
    split = replace(split_of([0] * 200), keys=np.arange(200, dtype=np.uint64) % 100)
    held = hold_out(split, 0.5, "test")
    assert held[:100].tolist() == held[100:].tolist()


@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), st.sampled_from([1e-9, 0.2, 0.999999]))
def test_a_class_of_two_or_more_is_on_both_sides(sizes, share):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    held = hold_out(split_of(labels), share, "test")
    assert set(labels[~held]) == set(labels)
    assert set(labels[held]) == {label for label, size in enumerate(sizes) if size > 1}


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=1), st.sampled_from([0.01, 0.99]))
def test_groups_are_never_split_and_leave_every_class_a_training_image(rows, share):
    labels, groups = np.array(rows).T
    held = hold_out(split_of(labels, groups=groups), share, "test")
    assert set(groups[held]).isdisjoint(groups[~held])
    assert set(labels[~held]) == set(labels)


def test_a_class_is_on_both_sides_in_each_of_its_tasks():
    held = hold_out(split_of([0] * 6, tasks=[0, 0, 1, 1, 2, 2]), 1e-9, "test")
    assert held.reshape(3, 2).sum(axis=1).tolist() == [1, 1, 1]
