"""`fleet.compression`, from single tensors to whole runs."""

import numpy as np
import pytest
import tiny
import torch

import drod
from drod.settings.keys import digest
from drod.trained.compression import compress_reply, compress_weights, decompress_reply, decompress_request
from drod.trained.messages import Reply, Request

ON = {"fleet.compression": True}


def request(tensors):
    return Request("train", 0, None, None, 0, tensors)


def test_each_channel_of_a_weight_is_rounded_to_its_own_255_steps():
    exact = {
        "weights/a": torch.tensor([[127.0, -3.4, 0.0], [0.5, 0.3, -63.5], [0.0, 0.0, 0.0]]),
        "weights/bias": torch.tensor([0.123]),
        "statistics/0/a": torch.tensor([[0.123], [4.567]]),
    }
    sent = compress_weights(exact)
    assert sent["weights/a"].tolist() == [[254, 124, 127], [128, 128, 0], [127, 127, 127]]
    received = decompress_request(request(sent)).tensors
    rounded = torch.tensor([[127.0, -3.0, 0.0], [0.5, 0.5, -63.5], [0.0, 0.0, 0.0]])
    assert tiny.same_tensors(received, exact | {"weights/a": rounded})


def test_changes_are_packed_in_pairs_and_added_to_the_exact_weights():
    exact, received = (request({"weights/a": torch.full((1, 3), value)}) for value in (1.25, 1.0))
    trained = Reply(1, {"weights/a": torch.tensor([[8.0, 1.0, -1.0]])})
    sent = compress_reply(trained, received, np.random.default_rng(0))
    assert sent.tensors["weights/a"].tolist() == [[0xE7, 0x50]]
    assert decompress_reply(sent, exact).tensors["weights/a"].tolist() == [[8.25, 1.25, -0.75]]


def test_a_change_of_a_tenth_of_a_step_survives_on_average():
    start, change = request({"weights/a": torch.zeros(1, 40_000)}), torch.full((1, 40_000), 0.1)
    change[0, 0] = 7
    sent = compress_reply(Reply(1, {"weights/a": change}), start, np.random.default_rng(0))
    assert decompress_reply(sent, start).tensors["weights/a"][0, 1:].mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("preset", ["demo", "laptop", "paper"])
def test_every_tier_of_a_preset_moves_at_least_three_and_a_half_times_fewer_bytes(preset):
    given = {"data.source": "digits"}
    for exact, compressed in zip(*(drod.plan(preset, overrides=given | o) for o in ({}, ON)), strict=True):
        assert exact.bytes_per_round >= 3.5 * compressed.bytes_per_round


@pytest.mark.usefixtures("no_report")
def test_a_compressed_run_resumes_exactly_and_moves_the_bytes_that_were_planned(patterns, tmp_path):
    given = ON | {"method.scheme": "fedavg", "data.tasks": 2}
    whole = tiny.run(patterns, tmp_path / "whole", given)
    with pytest.raises(KeyboardInterrupt):
        tiny.run(patterns, tmp_path / "resumed", given, tiny.Notes(stop_after=3))
    tiny.run(patterns, tmp_path / "resumed", given)
    assert tiny.same_tensors(*(tiny.final_tensors(tmp_path / name) for name in ("whole", "resumed")))
    for tier in whole.tiers:
        assert tier.bytes_sent + tier.bytes_received == 4 * tier.bytes_per_round


def test_it_is_off_by_default_and_the_frozen_learner_refuses_it():
    assert digest(drod.load_settings("paper", {"fleet.compression": False})) == digest(drod.Settings())
    assert digest(drod.load_settings("paper", ON)) != digest(drod.Settings())
    with pytest.raises(drod.DrodError, match=r"no use for fleet\.compression"):
        drod.load_settings("frozen", ON)
