import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from tiny import Bench, same_tensors, shard

from drod.nn.preprocessing import MEAN, STD, crop_and_flip, normalise
from drod.nn.tensors import all_finite, under
from drod.settings.schema import TrainSettings
from drod.trained.local.batches import plan_batches
from drod.trained.local.buffers import Reservoir, balanced

NOTHING = np.empty(0, dtype=np.int64)


@pytest.mark.parametrize("examples", [1, 3, 33])
@pytest.mark.parametrize("buffer", [0, 30])
@pytest.mark.parametrize("kernels", ["fast", "reference"])
def test_a_client_with_few_examples_trains(examples, buffer, kernels):
    bench = Bench({"train.batch": 32, "continual.buffer": buffer, "runtime.kernels": kernels})
    request = bench.request(2)
    reply, _ = bench.client().handle(request, shard(np.arange(examples) % 2), bench.empty_state)
    assert reply.examples == examples
    assert all_finite(reply.tensors)
    assert not torch.equal(reply.tensors["weights/exit8.bias"], request.tensors["weights/exit8.bias"])


def test_a_client_sends_its_own_slice_and_statistics_and_nothing_else():
    bench = Bench()
    reply, _ = bench.client().handle(bench.request(1), shard([0, 1] * 40), bench.empty_state)
    sizes = {f"weights/{name}": size for name, size in bench.ladder.layouts[1].sizes.items()}
    for tier in (1, 2):
        sizes |= {
            f"statistics/{tier}/{name}": pair.shape
            for name, pair in bench.model.tiers[tier].statistics.items()
        }
    assert {name: tensor.shape for name, tensor in reply.tensors.items()} == sizes


def test_images_are_offered_once_in_the_first_round_that_a_client_joins():
    bench, images = Bench({"train.epochs": 2, "continual.buffer": 300}), shard([0, 1] * 10)
    client = bench.client()
    _, first = client.handle(bench.request(round=1), images, bench.empty_state)
    _, second = client.handle(bench.request(round=0), images, first)
    _, third = client.handle(bench.request(task=1), shard([2, 3, 3], seed=1), second)
    assert [state.offers for state in (first, second, third)] == [20, 20, 23]
    assert third.labels.bincount().tolist() == [10, 10, 1, 2]
    stored = {
        (bytes(pixels.numpy()), int(label)) for pixels, label in zip(first.images, first.labels, strict=True)
    }
    assert stored == {
        (bytes(pixels.numpy()), label) for pixels, label in zip(images.store, images.labels, strict=True)
    }


def test_a_repeated_request_gives_the_same_reply_and_state():
    bench = Bench({"continual.method": "derpp"})
    client = bench.client()
    _, state = client.handle(bench.request(), shard([0, 1] * 10), bench.empty_state)
    once, again = (client.handle(bench.request(task=1), shard([2, 3] * 10), state) for _ in range(2))
    assert same_tensors(once[0].tensors, again[0].tensors)
    assert same_tensors(once[1].to_tensors(), again[1].to_tensors())


def test_recalibration_measures_the_mean_and_variance_of_the_clients_images():
    bench, images = Bench(), shard([0, 1] * 15)
    request = bench.request(1, kind="recalibrate")
    reply, _ = bench.client().handle(request, images, bench.empty_state)
    stem = F.conv2d(normalise(images.store), under("weights", request.tensors)["stem.weight"], padding=1)
    expected = torch.stack([stem.mean(dim=(0, 2, 3)), stem.var(dim=(0, 2, 3))])
    torch.testing.assert_close(reply.tensors["stem"], expected, rtol=1e-4, atol=1e-5)


def test_a_reservoir_holds_every_offer_equally_often():
    held = np.zeros(20)
    for seed in range(2000):
        reservoir, rng = Reservoir(5, NOTHING, offers=0, room=20), np.random.default_rng(seed)
        for rows in np.array_split(np.arange(20), 3):
            reservoir.offer(rows, rng)
        held[reservoir.held] += 1
    assert held / 2000 == pytest.approx(np.full(20, 0.25), abs=0.03)


@given(st.integers(0, 40), st.integers(1, 60), st.integers(1, 12), st.integers(1, 2))
def test_a_round_uses_each_image_once_an_epoch_and_replays_only_what_is_held(capacity, count, batch, epochs):
    reservoir, train = Reservoir(capacity, NOTHING, 0, count), TrainSettings(batch=batch, epochs=epochs)
    new, held = [], set()
    for draw in plan_batches(np.arange(count), reservoir, True, 1, train, np.random.default_rng(0)):
        replayed = draw.rows[draw.parts[0] :].tolist()
        assert len(set(replayed)) == len(replayed) == min(batch, len(held))
        assert set(replayed) <= held
        new, held = new + draw.rows[: draw.parts[0]].tolist(), set(reservoir.held.tolist())
    assert sorted(new) == sorted(list(range(count)) * epochs)
    assert len(held) == min(capacity, count)


def test_a_balanced_buffer_leaves_no_slot_empty():
    labels = np.repeat([0, 1, 2], [50, 2, 20])
    assert np.bincount(labels[balanced(labels, 12, np.random.default_rng(0))]).tolist() == [5, 2, 5]


@pytest.mark.parametrize(
    ("overrides", "slots"),
    [
        ({}, [640] * 10),
        ({"continual.buffer_split": "capacity"}, [1600] * 3 + [400] * 3 + [100] * 4),
        ({"continual.buffer": 3}, [1] * 3 + [0] * 7),
        ({"continual.buffer": [5, 0, 2]}, [5] * 3 + [0] * 3 + [2] * 4),
        ({"continual.method": "lwf"}, [0] * 10),
    ],
)
def test_the_buffer_is_divided_by_largest_remainder(overrides, slots):
    assert (
        list(
            Bench({"fleet.clients": [3, 3, 4], "continual.buffer": 6400} | overrides).experiment.buffer_slots
        )
        == slots
    )


@given(st.integers(0, 10**9), st.lists(st.integers(1, 9), min_size=3, max_size=3))
def test_the_fleet_has_exactly_its_total_of_slots(total, clients):
    bench = Bench({"fleet.clients": clients, "continual.buffer": total, "continual.buffer_split": "capacity"})
    assert sum(bench.experiment.buffer_slots) == total


def test_crops_and_flips_equal_slices_of_the_padded_image():
    images = shard([0, 0, 0]).store
    offsets, flips = torch.tensor([[0, 4], [2, 2], [3, 1]]), torch.tensor([False, True, True])
    padded = F.pad(images, (0, 0, 2, 2, 2, 2))
    expected = [padded[0, :8, 4:], images[1].flip(1), padded[2, 3:11, 1:9].flip(1)]
    assert torch.equal(crop_and_flip(images, 2, offsets, flips), torch.stack(expected))


def test_pixels_are_scaled_to_one_and_standardised():
    images = shard([0]).store
    expected = (images / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
    torch.testing.assert_close(normalise(images), expected.permute(0, 3, 1, 2))
