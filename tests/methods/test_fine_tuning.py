from types import SimpleNamespace

import pytest
import torch

import drod
from drod.methods.arguments import Examples
from drod.methods.clock import Clock
from drod.methods.continual.er_lda import ErLda, discriminant
from drod.methods.experiment import assemble
from drod.nn.merge import Update
from drod.nn.preprocessing import zoom_and_flip
from drod.nn.tensors import corner

# Class 0 has the features 0 and 2, class 1 has no photo, and class 2 has 4 and 6.
TOTALS = {
    "counts": torch.tensor([2.0, 0.0, 2.0]),
    "sums": torch.tensor([[2.0], [0.0], [10.0]]),
    "gram": torch.tensor([[56.0]]),
}


def test_the_discriminant_parts_two_classes_midway():
    # The variance within a class is 1, and 2 after shrinking.
    weight, bias = discriminant(**TOTALS, shrinkage=1.0)
    assert weight[:, 0].tolist() == pytest.approx([-1, 0, 1], abs=1e-3)
    assert bias.tolist() == pytest.approx([3, 0, -3], abs=1e-2)


def test_a_class_without_photos_in_a_tier_keeps_its_trained_head():
    # The trained rows of the two known classes are twice as long as the discriminant's, which is scaled up.
    # Each of those classes has 2 photos, so the discriminant gets 2/3 of the blend of 0.75.
    trained = torch.tensor([[2.0], [5.0], [2.0]])
    weight, bias = ErLda(gain=1, shrinkage=1, blend=0.75).classifier(trained, **TOTALS)
    assert weight[:, 0].tolist() == pytest.approx([0, 5, 2], abs=1e-2)
    assert (weight[:, 0] * 3 + bias).tolist() == pytest.approx([0, 0, 0], abs=1e-2)  # at the mean feature


def test_each_tier_imitates_the_first_of_the_teachers_features():
    # Without their means, the student's rows are ±(1, 0), and the first two of the teacher's ±(3, 4).
    student = torch.tensor([[6.0, 5.0], [4.0, 5.0]])
    batch = SimpleNamespace(teacher_features=torch.tensor([[6.0, 8.0, 0.0], [0.0, 0.0, 99.0]]))
    method = ErLda(imitation=5)
    losses = [method.extra_loss(SimpleNamespace(tier=tier, features=student, batch=batch)) for tier in (0, 1)]
    assert losses == pytest.approx([10 * (1 - 0.6), 5 * (1 - 0.6)])


def test_an_image_and_its_views_count_once_together():
    def examples(*values):
        return Examples(torch.zeros(len(values), dtype=torch.int64), torch.tensor(values).view(-1, 1))

    visit = SimpleNamespace(
        buffered=examples(1.0),
        fresh=examples(3.0),
        augmented=examples(5.0, 7.0),
        features=lambda some: some.read,
        classes=SimpleNamespace(current=[True]),
    )
    totals = {name: total.item() for name, total in ErLda(views=3).answer(visit).items()}
    assert totals == {"counts": 2, "sums": (4 + 3 * 12) / 4, "gram": (10 + 3 * 74) / 4}


def test_zooming_enlarges_the_chosen_part():
    ramp = torch.arange(8.0).expand(2, 3, 8, 8)
    halves = torch.full((2, 2), 0.5)
    zoomed = zoom_and_flip(ramp, halves, torch.tensor([[1.0, 0.0], [1.0, 0.0]]), torch.tensor([False, True]))
    right_half = [3.75, 4.25, 4.75, 5.25, 5.75, 6.25, 6.75, 7.0]
    assert zoomed[0, 0, 0].tolist() == pytest.approx(right_half, abs=1e-3)
    assert zoomed[1, 0, 0].tolist() == pytest.approx(right_half[::-1], abs=1e-3)


def test_a_tier_that_shrinks_its_images_meets_the_same_budget_with_more_channels():
    network = {"model.backbone": "mobilenetv2", "model.stem": "imagenet", "data.image_size": 128}
    whole = drod.plan("paper", overrides=network)
    shrunk = drod.plan("paper", overrides=network | {"method.side_ratio": 0.75})
    assert [tier.side for tier in shrunk] == [None, 96, 96]
    assert [tier.macs / shrunk[0].macs for tier in shrunk] == pytest.approx([1, 0.25, 0.0625], rel=0.005)
    assert all(tier.matched for tier in shrunk)
    assert shrunk[1].params > 1.5 * whole[1].params
    with pytest.raises(drod.DrodError, match="takes images at one size"):
        drod.plan("paper", overrides={"method.side_ratio": 0.75})


def test_the_smallest_tiers_weights_move_furthest():
    experiment = assemble(drod.load_settings("demo", {"method.server": "tiered"}))
    layouts = experiment.ladder(10).layouts
    old = layouts[0].initial_weights(0)
    update = Update(layouts[0].initial_weights(1), 1)
    new = experiment.rule_for(layouts).aggregate(old, [update], Clock(0, 0, 10, 0), {})
    name = "block7.conv1.weight"
    smallest = layouts[2].sizes[name]
    rows_of_largest = slice(layouts[1].sizes[name][0], None)
    for part, share in ((lambda w: corner(w, smallest), 0.04), (lambda w: w[rows_of_largest], 0.01)):
        moved = part(new[name] - old[name]).norm() / part(old[name]).norm()
        assert moved == pytest.approx(share, rel=0.35)
