import pytest
import torch
import torch.nn.functional as F
from plain import PlainResNet, clear_of_the_kinks
from tiny import CLASSES, Bench, random_batch, same_tensors

from drod.methods.losses import soft_cross_entropy
from drod.nn.tensors import corner, under
from drod.trained.local.trainer import Trainer

OPTIMISERS = [{}, {"train.momentum": 0.9, "train.weight_decay": 0.01}]


def trainer_for(bench, tier):
    owned = torch.ones(CLASSES, dtype=torch.bool)
    return Trainer(bench.experiment, bench.ladder, bench.runtime.kernels, bench.request(tier), owned)


@pytest.mark.parametrize("kernels", ["reference", "fast"])
@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize(("own", "drawn"), [(0, 0), (0, 1), (1, 2)])
def test_steps_equal_those_of_torch_nn_and_sgd(own, drawn, optimiser, kernels):
    bench = Bench({"model.width": 8, "train.lr": 0.01, "runtime.kernels": kernels} | optimiser)
    clear_of_the_kinks(bench.model.weights)
    train, trainer = bench.settings.train, trainer_for(bench, own)
    plain = PlainResNet(bench.ladder.shapes[drawn], CLASSES).load_prefix(bench.model.weights)
    sgd = torch.optim.SGD(plain.parameters(), train.lr, train.momentum, weight_decay=train.weight_decay)
    for seed in range(2):
        batch = random_batch(20, seed)
        sgd.zero_grad()
        loss = F.cross_entropy(plain(batch.images), batch.labels)
        loss.backward()
        sgd.step()
        assert float(trainer.step(drawn, batch)) == pytest.approx(loss.item(), rel=1e-4)

    outcome = trainer.outcome()
    errors, changes = [], []
    for name, expected in plain.weights().items():
        errors.append((corner(outcome[f"weights/{name}"], expected.shape) - expected).flatten())
        changes.append((corner(bench.model.weights[name], expected.shape) - expected).flatten())
    assert torch.cat(errors).norm() < 1e-3 * torch.cat(changes).norm()
    torch.testing.assert_close(
        under(f"statistics/{drawn}", outcome), plain.statistics(), rtol=1e-3, atol=1e-3
    )
    assert {name.split("/")[1] for name in outcome if name.startswith("statistics")} == {str(drawn)}


@pytest.mark.parametrize("geometry", ["drod", "width", "shortcut", "depth"])
@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_a_step_moves_no_weight_outside_its_slice(geometry, optimiser):
    bench = Bench({"method.geometry": geometry, "model.width": 8} | optimiser)
    trainer, small = trainer_for(bench, 0), bench.ladder.layouts[2]
    trainer.step(0, random_batch(8))  # leaves momentum everywhere
    before = {name: weight.clone() for name, weight in under("weights", trainer.outcome()).items()}
    trainer.step(2, random_batch(8, seed=1))
    for name, weight in under("weights", trainer.outcome()).items():
        moved = weight != before[name]
        if name in small.sizes:
            assert corner(moved, small.sizes[name]).any()
            corner(moved, small.sizes[name]).fill_(False)
        assert not moved.any()


def test_training_leaves_the_request_as_it_was():
    bench = Bench()
    before = {name: tensor.clone() for name, tensor in bench.model.to_tensors().items()}
    trainer_for(bench, 0).step(1, random_batch(8))
    assert same_tensors(bench.model.to_tensors(), before)


@pytest.mark.parametrize("geometry", ["drod", "depth"])
def test_distillation_adds_the_gradients_of_both_tiers(geometry):
    bench = Bench(
        {
            "options.fjord.distill": True,
            "method.geometry": geometry,
            "model.width": 8,
            "runtime.kernels": "reference",
        }
    )
    batch, trainer = random_batch(12), trainer_for(bench, 0)
    teacher, student = (
        PlainResNet(bench.ladder.shapes[tier], CLASSES).load_prefix(bench.model.weights) for tier in (0, 2)
    )
    logits = teacher(batch.images)
    (F.cross_entropy(logits, batch.labels) + soft_cross_entropy(student(batch.images), logits)).backward()
    expected = {name: weight.clone() for name, weight in bench.model.weights.items()}
    for name, weight in (*teacher.weights().items(), *student.weights().items()):
        corner(expected[name], weight.shape).sub_(bench.settings.train.lr * weight.grad)

    trainer.step(2, batch)
    torch.testing.assert_close(under("weights", trainer.outcome()), expected, rtol=0, atol=1e-5)


def test_observing_changes_nothing():
    trainer, twin = trainer_for(Bench(), 0), trainer_for(Bench(), 0)
    trainer.observe(random_batch(8, seed=1).images)
    for each in (trainer, twin):
        each.step(0, random_batch(8))
    assert same_tensors(trainer.outcome(), twin.outcome())
