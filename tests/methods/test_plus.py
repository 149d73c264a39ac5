"""The ingredients of the `plus` recipe, and how a recipe names them."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from plain import PlainResNet
from tiny import CLASSES, Bench, shard

import drod
from drod.methods.clock import Clock
from drod.methods.experiment import assemble
from drod.methods.favour_own_tier import own_tier_share
from drod.methods.one_way import closed_blocks
from drod.methods.prior_correction import log_prior
from drod.methods.server_rules import SERVER_RULES
from drod.methods.server_rules.orthogonal import orthogonalise
from drod.nn.backbones.base import Layout, Parameter
from drod.nn.merge import Update
from drod.nn.preprocessing import normalise
from drod.settings import to_toml
from drod.settings.keys import as_flat, differences
from drod.settings.recipes import OPTION_DEFAULTS, RECIPES
from drod.trained.local.batches import plan_batches
from drod.trained.local.buffers import Reservoir
from drod.trained.model import read_model


def orthogonal(outputs=1, **options):
    """The rule for a network whose one hidden layer has the weight `w`."""
    wiring = SimpleNamespace(parameters={"w": Parameter((outputs, 1, 1, 1), "weight")})
    return SERVER_RULES["orthogonal"](**options).for_layout(Layout(wiring, {}))


def server_step(weight, change, round=0, rounds=11, memory=None, task=0, **options):
    """Matrices in and out, standing for 1×1 convolutions."""
    rule = orthogonal(len(weight), **{"step": 0.5, "hold": 0.5, "final": 0.2} | options)
    old, new = ({"w": matrix[:, :, None, None]} for matrix in (weight, weight + change))
    clock = Clock(task, round, rounds, round)
    return rule.aggregate(old, [Update(new, 1)], clock, {} if memory is None else memory)["w"][:, :, 0, 0]


@pytest.mark.parametrize(
    ("round", "rounds", "change", "slope"),
    [
        (0, 11, 1, 0.5),
        (5, 11, 9, 0.5),
        (8, 11, 1, 0.26),
        (10, 11, 1, 0.1),
        (0, 1, 1, 0.5),
        (0, 11, 0.002, 0.05),
    ],
)
def test_the_server_turns_a_convolution_by_a_falling_share_of_its_length(round, rounds, change, slope):
    [[along, across]] = server_step(torch.tensor([[2.0, 0]]), torch.tensor([[0.0, change]]), round, rounds)
    assert (across / along).item() == pytest.approx(slope, rel=1e-4)
    assert torch.hypot(along, across).item() == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize(("task", "decay", "slope"), [(0, 0.5, 0.5), (6, 0.5, 0.25), (6, 0, 0.5)])
def test_the_servers_step_can_shrink_from_task_to_task(task, decay, slope):
    weight, change = torch.tensor([[2.0, 0]]), torch.tensor([[0.0, 1]])
    [[along, across]] = server_step(weight, change, task=task, task_decay=decay)
    assert (across / along).item() == pytest.approx(slope, rel=1e-4)


def test_a_plugin_may_rebuild_the_rule_or_give_it_some_of_the_weights():
    bench = Bench({"method.server": "orthogonal"})
    layout, old = bench.ladder.layouts[0], bench.model.weights
    chosen, new = bench.experiment.rule_for([layout]), layout.initial_weights(1)

    def step(rule, names):
        update = Update({name: new[name] for name in names}, 1)
        return rule.aggregate({name: old[name] for name in names}, [update], Clock(0, 0, 2, 0), {})

    whole = step(chosen, old)
    rebuilt = type(chosen)(**chosen.model_dump())
    with pytest.raises(drod.DrodError, match="for_layout"):
        step(rebuilt, old)
    assert tiny.same_tensors(step(rebuilt.for_layout(layout), old), whole)
    assert torch.equal(step(chosen, ["stem.weight"])["stem.weight"], whole["stem.weight"])


def test_momentum_looks_ahead():
    weight, memory = torch.tensor([[1.0, 0, 0]]), {}
    server_step(weight, torch.tensor([[0.0, 4, 0]]), memory=memory)
    [[_, second, third]] = server_step(weight, torch.tensor([[0.0, 1, 2]]), memory=memory)
    assert memory["w"].flatten().tolist() == [0, 3, 2]
    assert (second / third).item() == pytest.approx((1 + 1.5) / (2 + 1), rel=1e-4)


@pytest.mark.parametrize("size", [(3, 5), (5, 3)])
def test_singular_values_are_evened_out_and_their_vectors_kept(size):
    matrix = torch.randn(size, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalise(left * torch.tensor([1, 0.2, 0.02]) @ right, 5) @ right.T
    torch.testing.assert_close(core, core.diag().diag(), rtol=0, atol=1e-3)
    assert 0.6 < core.diag().min() < core.diag().max() < 1.3


def test_weights_that_nobody_holds_keep_their_values_and_the_others_their_length():
    old, held = torch.tensor([3.0, 4, 7]).view(1, 3, 1, 1), torch.tensor([True, True, False]).view(1, 3, 1, 1)
    update = Update({"w": old + 1}, 1, masks={"w": held})
    new = orthogonal().aggregate({"w": old}, [update], Clock(0, 0, 9, 0), {})["w"].flatten()
    assert new[2] == 7
    assert new[0] > 3
    assert new[:2].norm().item() == pytest.approx(5, rel=1e-4)


@pytest.mark.parametrize(("small", "slope"), [(2, 0.1), (3, 0.01)])
def test_the_weights_that_all_clients_hold_take_a_step_of_their_own_if_they_are_few(small, slope):
    old, change = (torch.tensor(row).view(1, 4, 1, 1) for row in ([1.0, 0, 1, 0], [0, 0.01, 0, 0.01]))
    held = torch.arange(4).view(1, 4, 1, 1) < small
    updates = [Update({"w": old + change}, 1), Update({"w": old + change}, 1, masks={"w": held})]
    rule = orthogonal(stretch=1, shared_stretch=10)
    new = rule.aggregate({"w": old}, updates, Clock(0, 0, 9, 0), {})["w"].flatten()
    assert (new[1::2] / new[::2]).tolist() == pytest.approx([slope, 0.01], rel=1e-4)
    assert new.norm().item() == pytest.approx(2**0.5, rel=1e-4)


def test_weights_that_nobody_moved_get_no_step_and_other_tensors_take_the_plain_mean():
    weight, change = torch.tensor([[1.0, 1], [1, 0]]), torch.tensor([[1.0, 2], [3, 0]])
    assert server_step(weight, change)[1, 1] == 0
    assert torch.equal(server_step(weight, 0 * change), weight)
    rule, updates = orthogonal(), [Update({"head": weight + change}, 1)]
    merged = rule.aggregate({"head": weight, "w": weight}, updates, Clock(0, 0, 9, 0), {})
    assert torch.equal(merged["head"], weight + change)


@given(st.lists(st.floats(1e-4, 1), min_size=1, max_size=64, unique=True))
def test_favouring_its_own_tier_costs_a_client_at_most_two_fifths_more(budgets):
    budgets.sort(reverse=True)
    share, uniform = own_tier_share(budgets), np.mean(budgets)
    assert uniform - 1e-9 <= share * budgets[0] + (1 - share) * uniform <= 1.4 * uniform + 1e-9


def test_a_client_of_the_papers_ladder_gives_over_half_its_steps_to_its_own_tier():
    bench = Bench({"train.favour_own_tier": True})
    for own, expected in enumerate([[0.541, 0.230, 0.230], [0, 0.667, 0.333], [0, 0, 1]]):
        tiers = bench.client()._draw_tiers(bench.request(own), 20_000)
        assert np.bincount(tiers, minlength=3) / len(tiers) == pytest.approx(expected, abs=0.01)


def test_a_gentle_split_doubles_the_slots_for_sixteen_times_the_budget():
    overrides = {"fleet.budgets": [1, 0.0625], "fleet.clients": [1, 2], "continual.buffer": 40}
    assert Bench(overrides | {"continual.buffer_split": "gentle"}).experiment.buffer_slots == (20, 10, 10)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("geometry", ["drod", "width"])
@pytest.mark.parametrize("one_way", [True, False])
def test_one_way_tiers_compute_the_smaller_tiers_features_exactly(geometry, one_way, patterns, tmp_path):
    overrides = {"method.recipe": "plus", "method.geometry": geometry, "model.width": 8, "data.tasks": 1}
    tiny.run(patterns, tmp_path, overrides | {"train.one_way": one_way})
    model, images = read_model(tmp_path).model, tiny.random_batch(16).images
    smallest = model.ladder.layouts[-1].sizes["exit8.weight"][1]
    model.weights["exit8.weight"][:, smallest:] = 0
    largest, *others = (
        PlainResNet(shape, CLASSES).load_prefix(model.weights)(images) for shape in model.ladder.shapes
    )
    assert [torch.allclose(largest, logits, atol=1e-3) for logits in others] == [one_way] * 2


def test_one_way_closes_nothing_where_a_larger_tier_would_be_left_with_no_outputs():
    assert closed_blocks(Bench({"method.theta": 1, "model.width": 32}).ladder.layouts) == []


def test_the_prior_is_the_share_among_new_images_plus_the_share_in_the_buffer():
    bench = Bench(
        {"train.prior_correction": True, "fleet.budgets": [1], "fleet.clients": [1], "continual.buffer": 4}
    )
    client, old, new = bench.client(), shard([0, 1, 1, 1]), shard([2, 2, 3, 2, 2], seed=1)
    _, state = client.handle(bench.request(task=1), old, bench.empty_state)  # so no later round offers again
    reply, _ = client.handle(bench.request(task=1), new, state)
    logits = PlainResNet(bench.ladder.shapes[0], CLASSES).load_prefix(bench.model.weights)(
        normalise(torch.cat([old.store, new.store]))
    )
    prior, labels = (
        torch.tensor([0.25, 0.75, 0.8, 0.2, 0, 0]),
        torch.from_numpy(np.concatenate([old.labels, new.labels])),
    )
    assert reply.loss == pytest.approx(F.cross_entropy(logits + prior.log(), labels).item(), rel=1e-4)


def test_plus_sets_its_ingredients_and_nothing_else_and_can_be_undone():
    paper, plus = drod.load_settings("laptop"), drod.load_settings("laptop", {"method.recipe": "plus"})
    assert {key: values[0] for key, values in differences(plus, paper).items()} == RECIPES["plus"] | {
        "method.recipe": "plus"
    }
    assert drod.load_settings(paper, {"method.recipe": "plus"}) == plus
    assert drod.load_settings(plus, {"method.recipe": "paper"}) == paper


def test_plus2_replaces_the_options_that_a_stored_run_spells_out_and_can_be_undone():
    def resolved(config, recipe):
        return assemble(drod.load_settings(config, {"method.recipe": recipe})).settings

    plus, plus2 = resolved("laptop", "plus"), resolved("laptop", "plus2")
    assert {key: as_flat(plus).get(key) for key in OPTION_DEFAULTS} == OPTION_DEFAULTS
    assert RECIPES["plus2"].items() <= as_flat(plus2).items()
    assert (resolved(plus, "plus2"), resolved(plus2, "plus")) == (plus2, plus)
    assert resolved(plus2, "paper") == resolved("laptop", "paper")


def test_plus2_takes_twice_the_steps_on_one_and_a_half_times_the_images():
    def sizes(recipe):
        train = drod.load_settings("laptop", {"method.recipe": recipe}).train
        buffer = Reservoir(100, np.arange(100), 100, 0)
        plans = plan_batches(np.arange(100, 164), buffer, False, 1, train, np.random.default_rng(0))
        return [plan.parts for plan in plans]

    assert (sizes("plus"), sizes("plus2")) == ([(32, 32)] * 2, [(32, 16)] * 4)


@given(slots=st.integers(1, 100), images=st.integers(1, 200))
def test_shuffled_replay_repeats_no_image_before_it_has_used_them_all(slots, images):
    train = drod.load_settings("laptop", {"method.recipe": "plus2"}).train
    buffer, rng = Reservoir(slots, np.arange(slots), slots, 0), np.random.default_rng(0)
    plans = plan_batches(np.arange(slots, slots + images), buffer, False, 1, train, rng)
    counts = np.bincount(np.concatenate([plan.rows for plan in plans]))[:slots]
    assert counts.max() - counts.min() <= 1 <= counts.max()


def test_the_prior_weighs_the_buffer_as_the_steps_do():
    train = drod.load_settings("laptop", {"method.recipe": "plus2"}).train
    prior = log_prior(np.array([1, 2]), np.array([0, 0, 0, 1]), 3, train)
    assert np.exp(prior) == pytest.approx([0.375, 0.625, 0.5], rel=1e-4)


def test_a_value_chosen_by_hand_wins_over_the_recipe(tmp_path):
    (tmp_path / "mine.toml").write_text('method.server = "mine"\n')
    flat = as_flat(
        drod.load_settings(tmp_path / "mine.toml", {"method.recipe": "plus", "train.recalibrate": False})
    )
    assert (flat["method.server"], flat["train.recalibrate"], flat["train.prior_correction"]) == (
        "mine",
        False,
        True,
    )


def test_a_default_that_a_file_spells_out_wins_over_the_recipe(tmp_path):
    (tmp_path / "mine.toml").write_text("train.one_way = false\n")
    train = drod.load_settings(tmp_path / "mine.toml", {"method.recipe": "plus"}).train
    assert (train.one_way, train.recalibrate) == (False, True)


@pytest.mark.parametrize(("old", "new"), [("paper", "plus"), ("paper", "plus2"), ("plus", "plus2")])
def test_a_recipe_that_a_file_undoes_in_full_is_refused(old, new, tmp_path):
    text = to_toml(drod.load_settings("demo", {"method.recipe": old}))
    (tmp_path / "config.toml").write_text(text.replace(f'"{old}"', f'"{new}"'))
    with pytest.raises(drod.DrodError, match="all set against it"):
        drod.load_settings(tmp_path / "config.toml")
