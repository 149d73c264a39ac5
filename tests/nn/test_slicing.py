from dataclasses import replace

import pytest
import torch
from hypothesis import given, strategies as st
from plain import PlainResNet
from tiny import CLASSES, Bench, random_batch, same_tensors

from drod.nn.backbones import Layout
from drod.nn.engine import TorchKernels
from drod.nn.merge import Update, merge
from drod.nn.slicing import Selection


@pytest.mark.parametrize(
    ("counts", "expected"), [((10, 30, 60), [2.5, 16 / 3, 9, 12, 9]), ((1, 1, 1), [2, 5, 9, 12, 9])]
)
def test_each_weight_is_averaged_over_the_clients_that_hold_it(counts, expected):
    wiring = Bench().ladder.layouts[0].wiring
    updates = [
        Update(
            {"stem.shift": torch.tensor(values)}, count, Selection(Layout(wiring, {"stream0": len(values)}))
        )
        for values, count in zip(([1.0], [2.0, 4], [3.0, 6, 9, 12]), counts, strict=True)
    ]
    assert merge({"stem.shift": torch.full((5,), 9.0)}, updates)["stem.shift"].tolist() == pytest.approx(
        expected, rel=1e-4
    )


@given(st.lists(st.integers(1, 500), min_size=1, max_size=6))
def test_with_one_tier_the_merge_is_fedavg(counts):
    layout = Bench().ladder.layouts[2]
    clients = [layout.initial_weights(seed) for seed in range(len(counts))]
    updates = (
        Update(weights, count, Selection(layout)) for weights, count in zip(clients, counts, strict=True)
    )
    for name, merged in merge(layout.initial_weights(99), updates).items():
        fedavg = sum(count * weights[name] for weights, count in zip(clients, counts, strict=True)) / sum(
            counts
        )
        torch.testing.assert_close(merged, fedavg)


def test_a_slice_goes_back_where_it_came_from_and_nothing_else_moves():
    model = Bench({"method.geometry": "width"}).model
    selection = Selection(
        model.ladder.layouts[1], {"stream0": torch.tensor([3, 0]), "hidden0": torch.tensor([1, 2])}
    )
    moved = {name: weight + 1 for name, weight in selection.extract(model.weights).items()}
    merged = merge(model.weights, [Update(moved, 7, selection)])
    torch.testing.assert_close(selection.extract(merged), moved)
    changed = (merged["block0.conv1.weight"] != model.weights["block0.conv1.weight"])[:, :, 0, 0]
    assert changed.nonzero().tolist() == [[1, 0], [1, 3], [2, 0], [2, 3]]
    assert (
        sum(int((merged[name] != model.weights[name]).sum()) for name in merged)
        == selection.layout.cost().params
    )


def test_weights_that_come_back_unchanged_stay_bit_for_bit():
    model = Bench().model
    updates = [
        Update(tier.selection.extract(model.weights), 3 + index, tier.selection)
        for index, tier in enumerate(model.tiers)
    ]
    assert same_tensors(merge(model.weights, updates), model.weights)
    assert same_tensors(merge(model.weights, []), model.weights)


def test_masked_entries_do_not_count():
    updates = [Update({"w": torch.tensor([2.0, 2, 2])}, 1, masks={"w": torch.tensor([True, False, False])})]
    updates.append(
        Update({"w": torch.tensor([4.0, 4, 4])}, 1, masks={"w": torch.tensor([True, True, False])})
    )
    assert merge({"w": torch.zeros(3)}, updates)["w"].tolist() == [3, 4, 0]


@pytest.mark.parametrize("geometry", ["drod", "width", "shortcut", "depth"])
@pytest.mark.parametrize("index", [0, 1, 2])
def test_an_extracted_tier_equals_a_plain_module_on_the_global_weights(geometry, index):
    bench, generator = (
        Bench({"method.geometry": geometry, "model.width": 8}),
        torch.Generator().manual_seed(0),
    )
    weights = {
        name: weight + 0.1 * torch.randn(weight.shape, generator=generator)
        for name, weight in bench.model.weights.items()
    }
    tier = bench.model.tiers[index]
    statistics = {
        name: 0.5 * torch.rand(pair.shape, generator=generator) + pair
        for name, pair in tier.statistics.items()
    }
    model = replace(bench.model, weights=weights).with_tier(index, replace(tier, statistics=statistics))
    images = random_batch(5).images
    expected = (
        PlainResNet(bench.ladder.shapes[index], CLASSES).load_prefix(weights, statistics).eval()(images)
    )
    for kernels in (TorchKernels(), bench.runtime.kernels):
        torch.testing.assert_close(
            model.tier_model(index).logits(images, kernels), expected, rtol=1e-4, atol=1e-4
        )


def test_initial_weights_have_pytorchs_default_ranges():
    solved = Bench({"model.width": 16}).ladder
    weights = solved.layouts[0].initial_weights(0)
    for name, fan_in in (("block7.conv2.weight", 128 * 9), ("exit8.weight", 128), ("stem.weight", 27)):
        assert weights[name].abs().max() == pytest.approx(fan_in**-0.5, rel=0.02)
        assert abs(weights[name].mean()) < 0.1 * fan_in**-0.5
