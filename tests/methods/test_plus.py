"""The ingredients of the `plus` recipe, and how a recipe names them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain import PlainResNet
from tiny import CLASSES, Bench, shard

import drod
from drod.clock import Clock
from drod.pixels import normalise
from drod.server_rules import SERVER_RULES
from drod.settings import to_toml
from drod.settings.keys import as_flat, differences
from drod.settings.recipes import RECIPES
from drod.slicing import Update


def server_step(change, round=0, rounds=9, **options):
    weights = {"w": torch.ones_like(change)}
    rule = SERVER_RULES["orthogonal"](**{"rate": 3, "final_rate": 1} | options)
    return (
        rule.aggregate(weights, [Update({"w": 1 + change}, 1)], Clock(0, round, rounds, round), {})["w"] - 1
    )


@pytest.mark.parametrize(("round", "rounds", "rate"), [(0, 9, 3), (4, 9, 3), (6, 9, 2), (8, 9, 1), (0, 1, 1)])
def test_the_servers_rate_falls_over_the_second_half_of_a_task(round, rounds, rate):
    change = torch.randn(4, 2, 3, 3, generator=torch.Generator().manual_seed(0))
    assert server_step(change, round, rounds).norm().item() == pytest.approx(
        rate * change.norm().item(), 1e-4
    )
    torch.testing.assert_close(server_step(change, round, rounds, iterations=0), rate * change)


@pytest.mark.parametrize("size", [(3, 5), (5, 3)])
def test_singular_values_are_evened_out_and_their_vectors_kept(size):
    left, _, right = torch.linalg.svd(
        torch.randn(size, generator=torch.Generator().manual_seed(0)), full_matrices=False
    )
    step = server_step((left * torch.tensor([1, 0.2, 0.02]) @ right)[:, :, None, None])
    core = left.T @ step[:, :, 0, 0] @ right.T
    torch.testing.assert_close(core, core.diag().diag(), rtol=0, atol=1e-3)
    assert core.diag().max() < 2 * core.diag().min()


def test_unheld_weights_stay_and_other_tensors_take_the_plain_mean():
    change = torch.tensor([[1.0, 2], [3, 0]])
    assert server_step(change[:, :, None, None])[1, 1] == 0
    assert not server_step(torch.zeros(2, 2, 1, 1)).any()
    assert torch.equal(server_step(change), change)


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


def test_a_recipe_that_a_file_undoes_in_full_is_refused(tmp_path):
    (tmp_path / "config.toml").write_text(to_toml(drod.load_settings("demo")).replace('"paper"', '"plus"'))
    with pytest.raises(drod.DrodError, match="all set against it"):
        drod.load_settings(tmp_path / "config.toml")
