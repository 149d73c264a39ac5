"""`fleet.compression` between a real server and its clients."""

import numpy as np
import pytest
from fleet.in_memory import MemoryFleet, is_training
from fleet.sites import largest_difference

import drod
from drod.exchange.messages import RoundRequest
from drod.fleet.wire import pack, unpack

pytestmark = pytest.mark.usefixtures("no_report")

ON = {"fleet.compression": True}


@pytest.mark.parametrize("method", ["ewc", "bic"])
def test_a_fleet_reaches_the_simulators_weights_and_counts_the_bytes_that_crossed(sites, tmp_path, method):
    real = MemoryFleet(tmp_path, sites.files, given := ON | {"continual.method": method})
    results, simulated = real.run(data=sites.whole), sites.simulated(given)
    assert largest_difference(real.out, simulated) == 0
    crossed = sum(
        array.nbytes
        for _, request, reply in real.traffic
        if isinstance(request.message, RoundRequest)
        for array in (*request.arrays.values(), *reply.arrays.values())
    )
    for tiers in (results.tiers, drod.read_results(simulated).tiers):
        assert sum(tier.bytes_sent + tier.bytes_received for tier in tiers) == crossed


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda scales: scales[1:], "has weights that are not compressed as agreed"),
        (lambda scales: scales * np.float32("nan"), "is not finite"),
        (lambda scales: scales + np.float32(1e9), "has diverged"),
    ],
)
def test_a_bad_compressed_update_is_rejected(sites, tmp_path, spoil, fault):
    def tamper(name, request, reply):
        if name != "shed" or not is_training(request.message, 0):
            return reply
        request_id, message, arrays = unpack(reply)
        scales = next(key for key in arrays if key.startswith("scales/"))
        return pack(request_id, message, arrays | {scales: spoil(arrays[scales])})

    real = MemoryFleet(tmp_path, sites.files, ON | {"data.tasks": 1, "train.rounds": 2})
    real.tamper = tamper
    real.run(data=sites.whole)
    assert any("client shed" in warning and fault in warning for warning in real.said.warnings)
