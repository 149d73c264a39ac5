import math

import numpy as np
import pytest
from hypothesis import given, strategies as st

from drod.fleet import gate
from drod.fleet.gate import (
    Debt,
    are_possible,
    doubt_labels,
    explain,
    fallen_classes,
    is_clearly_worse,
    paired_counts,
)

NAMES = ["ant", "bee"]


def judge(found, *arguments):
    return gate.judge(found, NAMES[: len(found)], *arguments)


def counts(*classes):
    """A class has its images, those right, those lost and gained, and those two again if they differ."""
    return np.array([one if len(one) == 6 else (*one, *one[2:]) for one in classes])


def worse_groups(verdict):
    return [one.group for one in verdict.comparisons if one.is_worse]


def test_counts_by_hand():
    labels, before = np.array([0, 0, 0, 1, 1]), np.eye(2)[[0, 0, 1, 1, 0]]
    after = np.array([[0, 1, 0], [1, 0, 2], [1, 0, 0], [0, 1, 0], [0, 1, 2]])
    found = paired_counts(labels, before, after)
    assert found.tolist() == [[3, 2, 1, 1, 2, 1], [2, 1, 0, 1, 0, 0]]
    assert are_possible(found)
    assert not are_possible(counts((3, 1, 2, 0)))


@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 500))
def test_with_no_margin_it_is_mcnemars_test(lost, gained, others):
    expected = lost - gained > 1.96 * math.sqrt(lost + gained)
    assert is_clearly_worse(lost + gained + others, lost, gained, 0) == expected


@pytest.mark.parametrize(("images", "churn"), [(30, 0.02), (100, 0.1), (1000, 0.01), (1000, 0.15)])
def test_a_loss_of_just_the_margin_is_seldom_called_clear_and_a_large_one_nearly_always(images, churn):
    def share_refused(loss):
        draws = np.random.default_rng(0).multinomial(
            images, [churn + loss, churn, 1 - 2 * churn - loss], 4000
        )
        return np.mean([is_clearly_worse(images, lost, gained, 0.02) for lost, gained, _ in draws.tolist()])

    assert share_refused(0.02) < 0.045
    assert share_refused(0.02 + 2.5 / math.sqrt(images)) > 0.95


def test_the_margin_is_in_points():
    ten_points = counts((1000, 900, 100, 0))
    assert [judge(ten_points, [0], 0, margin).outcome for margin in (2, 10)] == ["refused", "passed"]
    assert judge(counts((50, 50, 50, 0)), [0], 0, 100).outcome == "passed"


def test_new_classes_may_cost_what_more_classes_do_but_not_a_collapse():
    def outcome(right, lost_to_new):
        return judge(counts(*[(200, right, 0, 0, lost_to_new, 0)] * 2), [2], 1, 2)

    assert outcome(170, 30).outcome == "passed"
    assert worse_groups(outcome(170, 100)) == ["old classes beside the new ones"]
    assert outcome(199, 30).outcome == "refused"  # a model that is never wrong has no such excuse


def test_a_gain_on_some_old_classes_does_not_hide_a_collapse_on_others():
    found = counts((100, 5, 0, 90), (100, 95, 85, 0))
    assert worse_groups(judge(found, [0], 0, 2)) == ["classes not in this update", "the class bee"]
    assert worse_groups(judge(found, [1], 0, 2)) == ["old classes in this update", "the class bee"]


def test_with_too_few_images_it_says_so_unless_even_they_are_clear():
    verdicts = [judge(counts(one), [0], 0, 2) for one in ((0, 0, 0, 0), (29, 20, 2, 0), (30, 20, 2, 0))]
    assert explain(verdicts) == (
        "Too few held-out images to judge tier 0 (0), tier 1 (29): that takes 30. "
        "No other tier is clearly worse."
    )
    assert explain([judge(counts((10, 10, 9, 0)), [0], 0, 2)]).startswith(
        "Tier 0 fell from 100.0 to 10.0% on 10"
    )


def test_small_losses_add_up_until_they_are_clear_and_gains_pay_them_off():
    step = counts((1000, 900, 10, 0))
    debt = Debt()
    outcomes = []
    for _ in range(4):
        outcomes.append(judge(step, [0], 0, 2, debt).outcome)
        debt = debt.after(step, NAMES[:1])
    assert outcomes == ["passed", "passed", "passed", "refused"]
    assert debt.after(counts((1000, 860, 0, 45)), NAMES[:1]) == Debt(images=1000)


def test_a_small_class_cannot_collapse_unseen():
    large = (2000, 1900, 0, 0)
    assert worse_groups(judge(counts(large, (8, 8, 8, 0)), [0, 1], 0, 2)) == ["the class bee"]
    few = judge(counts(large, (3, 3, 3, 0)), [0, 1], 0, 2)
    assert (few.outcome, fallen_classes([few])) == ("passed", ["bee"])
    slowly = Debt(images=2012, by_class={"bee": 10})
    assert worse_groups(judge(counts(large, (12, 2, 2, 0)), [0, 1], 0, 2, slowly)) == ["the class bee"]


def doubt(labels, answers, shift=0):
    logits = np.eye(5, dtype=np.float32)[answers]
    logits[:, 0] += shift
    return doubt_labels(logits, np.array(labels), np.full(5, 0.9))


def test_labels_are_doubted_only_on_strong_evidence():
    every = [0, 1, 2, 3, 4] * 10
    assert doubt(every[:10], every[1:11])[:3] == ([0, 1, 2, 3, 4], 0, 10)
    assert doubt(every, [0] * 50)  # black frames, spread over the classes
    assert not doubt([0, 1], [1, 0])
    assert not doubt(every, every[:30] + every[1:21])
    assert not doubt(every, every, shift=5)  # a new style, in which everything looks like one class


def test_one_folder_in_the_wrong_place_is_doubted_among_right_ones():
    right = [0, 1, 2] * 10
    assert doubt(right + [3] * 8, right + [4] * 8)[:3] == ([3], 0, 8)
