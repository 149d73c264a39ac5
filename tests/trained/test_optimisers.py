import pytest
import torch
from tiny import CLASSES, Bench, random_batch

import drod
from drod.methods.clock import Clock
from drod.settings.schema import TrainSettings
from drod.trained.local.optimisers import choose_optimiser, learning_rate
from drod.trained.local.trainer import Trainer


def test_adamw_gives_each_weight_what_pytorch_would_for_the_steps_that_it_took_part_in():
    train, rng = TrainSettings(optimiser="adamw", lr=0.01, weight_decay=0.1), torch.Generator().manual_seed(0)
    weights, optimiser = torch.randn(6, generator=rng), choose_optimiser(train)
    inner, outer = (part.clone().requires_grad_() for part in weights.split(3))
    plain = torch.optim.AdamW([inner, outer], train.lr, weight_decay=train.weight_decay)
    slots = torch.zeros(optimiser.slots, 6)
    for width in (3, 3, 6, 3, 6, 6):
        gradient = torch.randn(width, generator=rng)
        inner.grad, outer.grad = gradient[:3], gradient[3:] if width == 6 else None
        plain.step()
        [step] = optimiser.direction([gradient], [weights[:width]], [[slot[:width]] for slot in slots], train)
        weights[:width] -= train.lr * step
    torch.testing.assert_close(weights, torch.cat([inner, outer]).detach(), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({"schedule": "step"}, [1, 1, 0.1, 0.01]),
        ({"schedule": "cosine", "warmup": 2}, [1 / 3, 2 / 3, 1, 0.5]),
    ],
)
def test_the_rate_of_each_round(settings, rates):
    train = TrainSettings(lr=1, **settings)
    found = [learning_rate(train, Clock(task=2, round=round, rounds=4, elapsed=9)) for round in range(4)]
    assert found == pytest.approx(rates, abs=1e-6)


def test_a_step_follows_the_schedule():
    bench, moves = Bench({"train.schedule": "cosine", "runtime.kernels": "reference"}), []
    for round in range(2):
        request, owned = bench.request(round=round), torch.ones(CLASSES, dtype=torch.bool)
        trainer = Trainer(bench.experiment, bench.ladder, bench.runtime.kernels, request, owned)
        trainer.step(0, random_batch(8))
        moves.append(trainer.outcome()["weights/stem.weight"] - bench.model.weights["stem.weight"])
    torch.testing.assert_close(moves[1], moves[0] / 2)


@pytest.mark.parametrize(
    "overrides", [{"train.optimiser": "adamw", "train.momentum": 0.9}, {"train.rounds": 3, "train.warmup": 3}]
)
def test_settings_that_contradict_each_other_are_refused(overrides):
    with pytest.raises(drod.DrodError, match=list(overrides)[1]):
        drod.load_settings("demo", overrides)
