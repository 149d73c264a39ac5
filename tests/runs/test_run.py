import json
import re

import numpy as np
import pytest
import tiny
import torch

import drod
from drod.data import load_dataset
from drod.methods import ClientRule, register
from drod.nn.engine import TorchKernels
from drod.nn.preprocessing import normalise
from drod.nn.tensors import all_finite
from drod.trained.checkpoint import read_checkpoint
from drod.trained.model import read_model

pytestmark = pytest.mark.usefixtures("no_report")


def test_replay_keeps_the_digits_that_finetuning_forgets(tmp_path):
    smaller = {"data.tasks": [5, 3, 2], "model.width": 8, "fleet.clients": [1, 1, 1], "train.rounds": 4}
    smaller |= {"runtime.device": "cpu", "runtime.precision": "fp32", "runtime.cores": 1}
    replay = drod.run(out=tmp_path / "er", overrides=smaller)
    finetune = drod.run(out=tmp_path / "finetune", overrides=smaller | {"continual.method": "finetune"})
    # Over 20 seeds, replay scores 75 with an sd of 5. Knowing only the last task scores about 33.
    assert finetune.fleet.class_il < 50 < replay.fleet.class_il

    trained, dataset = read_model(tmp_path / "er"), load_dataset(replay.config.data, drod.Display())
    names = np.array(dataset.classes)[dataset.test.labels]
    images = normalise(torch.tensor(dataset.test.images))
    for index, tier in enumerate(replay.tiers):
        predicted = trained.model.tier_model(index).logits(images, TorchKernels()).argmax(dim=1)
        right = np.array(replay.classes)[predicted] == names
        assert [len(row) for row in tier.class_il_matrix] == [1, 2, 3]
        assert tier.class_il_matrix[-1] == pytest.approx(
            [100 * right[np.isin(names, task)].mean() for task in replay.tasks]
        )
        assert list(tier.test_hits) == [right[names == name].sum() for name in replay.classes]
        assert tier.class_il == pytest.approx(np.mean(tier.class_il_matrix[-1]))
    assert replay.fleet.class_il == pytest.approx(np.mean([tier.class_il for tier in replay.tiers]))


@pytest.mark.parametrize(("buffer", "held"), [(0, 0), (2, 2), (10**9, 144)])
def test_the_fleet_holds_no_more_than_its_buffer(buffer, held, patterns, tmp_path):
    tiny.run(patterns, tmp_path, {"continual.buffer": buffer})
    assert sum(len(client.images) for client in read_checkpoint(tmp_path).clients) == held


def test_a_huge_rate_stops_with_the_place_named_and_saves_nothing_of_that_round(patterns, tmp_path):
    with pytest.raises(drod.DrodError, match=r"diverged on client 0 in task 1, round 1"):
        tiny.run(patterns, tmp_path, {"train.lr": 1e6})
    assert read_checkpoint(tmp_path) is None


def test_a_later_divergence_leaves_the_checkpoint_of_the_round_before(patterns, tmp_path):
    @register("diverging")
    class Diverging(ClientRule):
        def adjust_gradients(self, gradients, step):
            if (step.clock.task, step.clock.round) == (1, 1):
                gradients["stem.weight"].fill_(torch.inf)

    with pytest.raises(drod.DrodError, match=r"diverged on client 0 in task 2, round 2"):
        tiny.run(patterns, tmp_path / "diverged", {"method.client": "diverging"})
    with pytest.raises(KeyboardInterrupt):
        tiny.run(patterns, tmp_path / "stopped", display=tiny.Notes(stop_after=3))
    diverged, stopped = (read_checkpoint(tmp_path / name).server.model for name in ("diverged", "stopped"))
    assert tiny.same_tensors(diverged.to_tensors(), stopped.to_tensors())


def test_empty_clients_are_reported_and_skipped(patterns, tmp_path):
    """A task has 48 images, so at least 52 of the 100 clients get none."""
    sparse = {"fleet.clients": [1, 9, 90], "data.partition": "dirichlet", "data.alpha": 0.01}
    notes = tiny.Notes()
    results = tiny.run(patterns, tmp_path, sparse | {"continual.buffer": 10**6}, notes)
    assert list(results.warnings) == notes.warnings
    # The buffers are large enough to show which clients ever had an image.
    never = sum(not len(client.images) for client in read_checkpoint(tmp_path).clients)
    report = rf"\d+ of 100 clients get no new images in some task, {never} of them in every task: "
    assert any(re.match(report, warning) for warning in notes.warnings)
    rounds = [json.loads(line) for line in (tmp_path / "rounds.jsonl").read_text().splitlines()]
    assert all(0 < line["clients"] <= 100 - never and line["examples"] == 48 for line in rounds)
    assert all_finite(tiny.final_tensors(tmp_path))


def test_a_tier_without_clients_is_still_given_statistics(patterns, tmp_path):
    tiny.run(patterns, tmp_path, {"fleet.clients": [1, 0, 1], "method.scheme": "fedavg"})
    assert tiny.final_tensors(tmp_path)["tier1/statistics/stem"][0].count_nonzero()


def test_joint_takes_as_many_rounds_and_examples_as_the_tasks_in_turn(patterns, tmp_path):
    def totals(method):
        results = tiny.run(patterns, tmp_path / method, {"continual.method": method})
        rounds = [json.loads(line) for line in (tmp_path / method / "rounds.jsonl").read_text().splitlines()]
        return len(rounds), sum(line["examples"] for line in rounds), results.fleet.forgetting is None

    assert (totals("joint"), totals("finetune")) == ((6, 288, True), (6, 288, False))


def test_a_validation_split_is_scored_and_says_so(patterns, tmp_path):
    results = tiny.run(patterns, tmp_path, {"data.validation": 0.25, "continual.buffer": 10**6})
    trained_on = sum(len(client.images) for client in read_checkpoint(tmp_path).clients)
    assert results.scored_on == "validation"
    assert 0 < sum(results.tiers[0].test_images) == 144 - trained_on


def test_a_model_that_cannot_fit_is_refused_before_any_work(tmp_path):
    with pytest.raises(drod.DrodError, match=r"TB of memory.*model\.width"):
        drod.run("paper", out=tmp_path / "run", overrides={"model.width": 60_000})
    assert not (tmp_path / "run").exists()


def test_tensorboard_gets_each_rounds_loss(patterns, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tiny.run(patterns, tmp_path, {"runtime.tensorboard": True})
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    losses = [json.loads(line)["loss"] for line in (tmp_path / "rounds.jsonl").read_text().splitlines()]
    assert [event.value for event in logged] == pytest.approx(losses)
