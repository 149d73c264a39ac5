import json

import numpy as np
import pytest
import tiny
import torch

import drod
from drod.data import load_dataset
from drod.nn.engine import TorchKernels
from drod.nn.preprocessing import normalise
from drod.nn.tensors import all_finite
from drod.runs.checkpoint import read_checkpoint
from drod.runs.model_file import read_model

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


def test_a_huge_rate_stops_with_the_place_named_and_a_finite_checkpoint(patterns, tmp_path):
    with pytest.raises(drod.DrodError, match=r"diverged on client \d in task 1, round \d"):
        tiny.run(patterns, tmp_path, {"train.lr": 1e6})
    state = read_checkpoint(tmp_path)
    assert state is None or all_finite(state.server.model.weights)


def test_empty_clients_are_reported_and_skipped(patterns, tmp_path):
    sparse = {
        "fleet.clients": [1, 9, 90],
        "data.partition": "dirichlet",
        "data.alpha": 0.01,
        "fleet.participation": 0.2,
    }
    notes = tiny.Notes()
    results = tiny.run(patterns, tmp_path, sparse, notes)
    assert list(results.warnings) == notes.warnings
    assert any("client" in warning for warning in notes.warnings)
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
