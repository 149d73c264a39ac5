from dataclasses import replace

import numpy as np
import pytest
from data.samples import split_of
from hypothesis import given, strategies as st

from drod.data.holdout import hold_out, hold_out_of_update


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


def batch_of(labels, first_key):
    return replace(split_of(labels), keys=first_key + np.arange(len(labels), dtype=np.uint64))


@pytest.mark.parametrize("size", [1, 2, 3, 6, 30])
def test_updates_of_any_size_hold_out_a_fifth_or_a_little_less(size):
    """Of 6 images in 3 classes, the rule of a first run holds out half."""
    batches = (batch_of(np.arange(size) % 3, start) for start in range(0, 1800, size))
    held = np.concatenate([hold_out_of_update(batch, 0.2, learnt=range(3)) for batch in batches])
    assert 0.11 < held.mean() < 0.22


def test_an_update_of_some_size_divides_as_a_first_run_would():
    split = split_of(np.arange(300) % 3)
    assert hold_out_of_update(split, 0.2, learnt=[0]).tolist() == hold_out(split, 0.2, "test").tolist()


@given(st.lists(st.integers(0, 4), min_size=1, max_size=20), st.sampled_from([0.2, 0.999999]))
def test_an_update_keeps_over_two_thirds_and_an_image_of_each_new_class(labels, share):
    split = split_of(labels)
    held = hold_out_of_update(split, share, learnt=[0, 1])
    assert 3 * held.sum() < len(labels) or (held.sum() == 1 and len(labels) <= 3)
    assert set(labels) - {0, 1} <= set(split.labels[~held])
