"""The round loop, against clients that are played by hand."""

import pytest
import tiny
import torch
from tiny import Bench, same_tensors

from drod import DrodError
from drod.exchange.in_process import InProcess
from drod.exchange.rounds import Exchange
from drod.nn.tensors import prefixed, under
from drod.trained.messages import Reply, Request
from drod.trained.rounds import Schedule, ServerState, run_rounds


def play(bench, answer, rounds=1):
    """Run `rounds` rounds of a longer task. Returns the model, the records and the requests."""
    state, requests = ServerState(bench.model), []

    class Clients:
        def responses(self, instructions):
            for name, (question, payload, _) in instructions.items():
                requests.append(Request.of(question, payload, int(name), tiny.CLASSES, torch.device("cpu")))
                yield (name,), answer(requests[-1]).to_response()

    exchange = Exchange(InProcess(Clients(), bench.settings), bench.settings)
    running = run_rounds(bench.experiment, Schedule(((0, 1),), rounds + 1), state, exchange)
    records = [next(running) for _ in range(rounds)]
    return state.model, records, requests


def shifted(request, by=1.0):
    return prefixed(
        "weights", {name: weight + by for name, weight in under("weights", request.tensors).items()}
    )


def test_running_means_are_weighed_by_examples_and_kept_by_tier():
    bench = Bench({"fleet.clients": [0, 2, 0], "method.theta": 1})

    def answer(request):
        examples, mean = ((1, 0.0), (3, 4.0))[request.client]
        running = torch.tensor([[mean], [1.0]]).expand_as(request.tensors["statistics/1/stem"])
        return Reply(examples, {"statistics/1/stem": running})

    model, _, _ = play(bench, answer)
    assert set(model.tiers[1].statistics["stem"][0].tolist()) == {3.0}
    assert all(
        same_tensors(model.tiers[tier].statistics, bench.model.tiers[tier].statistics) for tier in (0, 2)
    )


def test_a_round_without_data_changes_nothing_and_warns():
    bench = Bench()
    model, [record], _ = play(bench, lambda request: Reply(0))
    assert same_tensors(model.to_tensors(), bench.model.to_tensors())
    assert record.loss is None
    assert "no client that took part had data" in record.warnings[0]


def test_weights_that_only_absent_clients_hold_stay_bit_for_bit():
    bench = Bench({"method.geometry": "width"})
    model, [record], _ = play(bench, lambda request: Reply(5, shifted(request)) if request.tier else Reply(0))
    assert model.weights["stem.shift"].tolist() == [1, 1, 0, 0]
    assert torch.equal(model.weights["stem.weight"][2:], bench.model.weights["stem.weight"][2:])
    assert "tier 0" in record.warnings[0]


@pytest.mark.parametrize(
    "fault",
    [
        {"weights/stem.shift": torch.tensor([torch.nan, 0])},
        {"weights/stem.shift": torch.zeros(9)},
        {"pixels": torch.zeros(1)},
    ],
)
def test_a_bad_update_is_named_and_not_merged(fault):
    def answer(request):
        return Reply(
            5, shifted(request) | (fault if request.client == 1 and request.clock.round == 1 else {})
        )

    with pytest.raises(DrodError, match="client 1 in task 1, round 2"):
        play(Bench({"method.geometry": "width"}), answer, rounds=2)


@pytest.mark.parametrize(
    ("scheme", "mean"), [("fjord", 2.5), ("fedavg", 2.5), ("fedrolex", 2), ("fiarse", 2), ("scalefl", 2)]
)
def test_each_scheme_weighs_clients_as_its_paper_does(scheme, mean):
    bench = Bench({"fleet.clients": [2, 0, 0], "method.scheme": scheme})
    model, _, _ = play(
        bench, lambda request: Reply(1 + 2 * request.client, shifted(request, 1 + 2 * request.client))
    )
    assert set(model.weights["stem.shift"].tolist()) == {mean}


def test_heterofl_merges_a_row_of_the_head_among_the_owners_of_its_class():
    bench = Bench({"fleet.clients": [2, 0, 0], "method.scheme": "heterofl"})
    owned = torch.tensor([[1, 1, 0, 0, 0, 0], [0, 1, 1, 0, 0, 0]], dtype=torch.bool)
    model, _, _ = play(bench, lambda r: Reply(1, shifted(r, 1 + 2 * r.client) | {"owned": owned[r.client]}))
    for name in ("exit8.bias", "exit8.weight"):
        change = (model.weights[name] - bench.model.weights[name]).reshape(6, -1).mean(dim=1)
        assert change.tolist() == pytest.approx([1, 2, 3, 0, 0, 0])


def test_a_share_of_the_clients_takes_part_and_each_gets_only_its_slice():
    bench = Bench({"fleet.clients": [3, 3, 4], "fleet.participation": 0.3})
    _, records, requests = play(bench, lambda request: Reply(1, shifted(request)), rounds=20)
    assert {record.clients for record in records} == {3}
    assert {request.client for request in requests} == set(range(10))
    for request in requests:
        layout = bench.ladder.layouts[bench.experiment.client_tiers[request.client]]
        assert {
            name: weight.shape for name, weight in under("weights", request.tensors).items()
        } == layout.sizes
    for tier, layout in enumerate(bench.ladder.layouts):
        sent = sum(record.sent[tier] for record in records)
        assert sent == 4 * layout.cost().params * sum(request.tier == tier for request in requests)
