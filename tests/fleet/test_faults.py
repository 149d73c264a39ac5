"""Clients that are slow, gone, late or wrong, and a server that stops. Time is made up, so nothing waits."""

import json

import numpy as np
import pytest
import torch
from fleet.in_memory import MemoryFleet, StillWaiting, is_training
from fleet.sites import largest_difference, write_classes

import drod
from drod import fleet
from drod.exchange.messages import BadMessage, RoundRequest
from drod.exchange.payload import to_arrays
from drod.fleet import wire
from drod.fleet.wire import Packet, Result, pack, unpack
from drod.nn.tensors import all_finite
from drod.trained.checkpoint import CHECKPOINT_FILE, read_checkpoint
from drod.trained.messages import to_tensors

pytestmark = pytest.mark.usefixtures("no_report")

WEIGHT = "weights/stem.weight"


def clients_by_round(real):
    return [json.loads(line)["clients"] for line in (real.out / "rounds.jsonl").read_text().splitlines()]


def said(real, *words):
    return any(all(word in warning for word in words) for warning in real.said.warnings)


def changed(reply, tensors=None, message=None, request_id=None):
    """`tensors` takes the reply's, and returns others."""
    unpacked = unpack(reply)
    return pack(
        request_id or unpacked.request_id,
        message or unpacked.message,
        to_arrays((tensors or dict)(to_tensors(unpacked.arrays))),
    )


def negated(tensors):
    return {name: -tensor if name.startswith("statistics/") else tensor for name, tensor in tensors.items()}


def enormous(tensors):
    """Finite, and so is its sum, until it is weighted by the number of images."""
    name = next(name for name in tensors if not name.startswith("weights/"))
    spoiled = tensors[name].clone()
    spoiled.view(-1)[0] = 3e38
    return tensors | {name: spoiled}


FAULTS = [
    ("is not finite", lambda reply, _: changed(reply, lambda t: t | {WEIGHT: t[WEIGHT] * torch.nan})),
    ("is not finite", lambda reply, _: changed(reply, message=Result(examples=5, loss=float("inf")))),
    (f"in that shape: {WEIGHT}", lambda reply, _: changed(reply, lambda t: t | {WEIGHT: t[WEIGHT][1:]})),
    (f"in that shape: {WEIGHT}", lambda reply, _: changed(reply, lambda t: t | {WEIGHT: t[WEIGHT].double()})),
    ("in that shape: extra", lambda reply, _: changed(reply, lambda t: t | {"extra": torch.ones(1)})),
    ("would swamp", lambda reply, _: changed(reply, lambda t: t | {WEIGHT: t[WEIGHT] * 1e30})),
    ("too large to merge", lambda reply, _: changed(reply, enormous)),
    ("lacks the tensor", lambda reply, _: changed(reply, lambda t: {WEIGHT: t[WEIGHT]})),
    ("negative variance", lambda reply, _: changed(reply, negated)),
    ("is stale", lambda reply, _: changed(reply, request_id="long ago")),
    ("repeats an earlier one", lambda _, previous: previous),
    ("is oversized", lambda *_: BadMessage("is oversized")),
    ("cannot be read", lambda reply, _: Packet(reply.header, reply.body[:-1])),
    (
        "cannot be read",
        lambda reply, _: Packet(reply.header.replace('"examples": ', '"examples": -'), reply.body),
    ),
    ("of the wrong kind", lambda reply, _: changed(reply, message=wire.FinalModel())),
]


def test_each_bad_update_is_named_and_leaves_the_weights_as_if_it_never_came(sites, tmp_path):
    overrides = {"data.tasks": 1, "train.rounds": len(FAULTS), "train.batch": 64}
    data = {"hall": write_classes(tmp_path / "few.npz", ["a", "b"], per_class=2)}
    overrides["fleet.roster"] = {"hall": 1, "shed": 1}
    real = MemoryFleet(tmp_path, data | {"shed": data["hall"]}, overrides)
    alone = MemoryFleet(tmp_path / "alone", data, overrides)
    previous = None

    def tamper(name, request, reply):
        nonlocal previous
        if name != "shed":
            return reply
        if not isinstance(request.message, RoundRequest):
            previous = reply
            return reply
        bad, previous = FAULTS[request.message.clock.round][1](reply, previous), reply
        return bad

    real.tamper = tamper
    results = real.run(needs_last_task=False)
    for number, (fault, _) in enumerate(FAULTS, 1):
        assert said(real, f"client shed in task 1, round {number},", fault)
    assert any("shed missed some rounds" in warning for warning in results.warnings)
    alone.run(needs_last_task=False)
    assert largest_difference(real.out, alone.out) == 0


@pytest.mark.parametrize(
    ("overrides", "kind"),
    [
        ({"continual.method": "bic"}, "answer"),
        ({"continual.method": "ewc", "options.ewc.images": 2}, "answer"),
        ({"train.recalibrate": True}, "recalibrate"),
        ({}, "score"),
    ],
)
def test_misshapen_replies_at_a_tasks_end_are_rejected_too(sites, tmp_path, overrides, kind):
    real = MemoryFleet(tmp_path, sites.files, overrides)

    def tamper(name, request, reply):
        is_hit = name == "shed" and getattr(request.message, "kind", request.message.type) == kind
        return changed(reply, lambda t: {key: t[key][None] for key in t}) if is_hit else reply

    real.tamper = tamper
    real.run()
    assert said(real, "Rejected the reply of client shed")
    assert not said(real, "Rejected", "porch")


@pytest.mark.parametrize(
    ("overrides", "kind"),
    [
        ({"continual.method": "ewc", "options.ewc.images": 2}, "answer"),
        ({"train.recalibrate": True}, "recalibrate"),
    ],
)
def test_a_reply_that_would_overflow_never_reaches_the_checkpoint(sites, tmp_path, overrides, kind):
    real = MemoryFleet(tmp_path, sites.files, overrides | {"data.tasks": 1})
    real.tamper = lambda name, request, reply: (
        changed(reply, enormous) if (name, getattr(request.message, "kind", "")) == ("shed", kind) else reply
    )
    real.run()
    assert all_finite(read_checkpoint(real.out).server.to_tensors())
    assert said(real, "client shed", "too large to merge")


def test_divergence_everywhere_stops_the_run_with_its_cause(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files, {"train.lr": 1e20})
    with pytest.raises(drod.DrodError, match=r"task 1, round 1 were rejected(.|\n)*train\.lr"):
        real.run()


def test_a_slow_client_misses_its_round_and_is_back_for_a_later_one(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files, {"data.tasks": 1, "train.rounds": 3})
    delays = {("shed", 0): 130, ("hall", 1): 60}
    real.slow = lambda name, message: (
        delays.get((name, message.clock.round), 0) if isinstance(message, RoundRequest) else 0
    )
    real.run(deadline=100)
    assert clients_by_round(real) == [2, 3, 3]
    assert said(real, "without shed, past the deadline in task 1, round 1")
    assert said(real, "client shed", "stale")


@pytest.mark.parametrize(("waits", "clients"), [(False, 1), (True, 2)])
def test_a_transfer_that_makes_progress_can_be_spared_the_deadline(sites, tmp_path, waits, clients):
    real = MemoryFleet(tmp_path, sites.files, {"data.tasks": 1})
    real.slow = lambda name, message: {"shed": 500, "porch": 10**6}.get(name, 0) * is_training(message, 0)
    real.slow_links = {"shed"}
    real.run(data=sites.whole, deadline=100, quorum=0.3, may_put_off=waits, needs_last_task=False)
    assert clients_by_round(real) == [clients]


@pytest.mark.parametrize("hangs_at", ["plan", "round"])
def test_a_client_that_hangs_costs_one_deadline(sites, tmp_path, hangs_at):
    real = MemoryFleet(tmp_path, sites.files)
    real.slow = lambda name, message: 10**6 * ((name, message.type) == ("shed", hangs_at))
    real.run(deadline=100, needs_last_task=False)
    assert clients_by_round(real) == [2, 2]
    assert sum("past the deadline" in warning for warning in real.said.warnings) == 1
    assert said(real, "lack their final tier: shed")


def test_a_round_waits_for_its_quorum_and_a_restarted_client_repeats_it_exactly(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files)
    crashes = [0, 1]

    def crash_after_saving():
        name, request, _ = real.traffic[-1]
        if "shed" not in real.clients and real.now() > 200 * (2 - len(crashes)):
            real.switch_on("shed", sites.files["shed"])
        elif crashes and name == "shed" and is_training(request.message, crashes[0]):
            real.switch_off("shed")
            del crashes[0]

    real.on_pause = crash_after_saving
    real.run(deadline=10, quorum=1)
    assert not crashes
    assert "Waiting for shed, to make up the quorum." in real.said.notes
    assert "with 10 buffered images" in real.notes["shed"].notes[1]
    assert largest_difference(real.out, sites.simulated()) == 0


def test_the_last_task_waits_for_every_client_and_one_that_missed_a_task_makes_it_up(sites, tmp_path):
    real = MemoryFleet(tmp_path, {name: sites.files[name] for name in ("hall", "porch")})
    with pytest.raises(StillWaiting):
        real.run(deadline=10)
    assert real.said.notes[-1].startswith("Waiting for shed, whose images the run needs.")
    real.longest_run *= 2
    real.switch_on("shed", sites.files["shed"])
    real.run(deadline=10)
    (trained,) = (
        r.message.examples for n, asked, r in real.traffic if n == "shed" and is_training(asked.message, 1)
    )
    assert trained == len(np.load(sites.files["shed"])["y_train"])


def test_a_rejected_last_task_stops_the_run_and_a_revoked_client_is_not_waited_for(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files, {"data.tasks": 1})
    real.tamper = lambda name, request, reply: (
        changed(reply, negated) if name == "shed" and is_training(request.message, 0) else reply
    )
    with pytest.raises(drod.DrodError, match="The last task lacks the images of shed"):
        real.run()
    fleet.revoke(real.server.path, "shed")
    real.switch_off("shed")
    real.run()
    assert clients_by_round(real) == [2]


def test_nothing_is_trained_without_a_quorum(sites, tmp_path):
    real = MemoryFleet(tmp_path, {"hall": sites.files["hall"]})
    with pytest.raises(StillWaiting):
        real.run(deadline=10)
    assert not real.out.exists()


def test_a_late_client_joins_and_a_client_that_missed_the_end_gets_its_tier_later(sites, tmp_path):
    real = MemoryFleet(tmp_path, {name: sites.files[name] for name in ("hall", "porch")})

    def come_and_go():
        message = real.traffic[-1][1].message
        if message.type == "score" and "shed" not in real.clients:
            real.switch_on("shed", write_classes(tmp_path / "late.npz", [*"012345", "unheard"]))
        if is_training(message, 1) and "porch" in real.clients:
            real.switch_off("porch")

    real.on_pause = come_and_go
    results = real.run(deadline=10, needs_last_task=False)
    assert said(real, "Starting without shed")
    assert ("shed", 1) in {
        (n, r.message.clock.task) for n, r, _ in real.traffic if isinstance(r.message, RoundRequest)
    }
    assert "left out: unheard" in real.notes["shed"].warnings[0]
    assert said(real, "lack their final tier: porch")
    assert not (real.folders["porch"] / "model.safetensors").exists()

    real.on_pause = lambda: None
    real.switch_on("porch", sites.files["porch"])
    assert real.run(deadline=10) == results
    assert (real.folders["porch"] / "model.safetensors").exists()
    assert not real.said.warnings


@pytest.mark.parametrize("method", ["derpp", pytest.param("bic", marks=pytest.mark.slow)])
def test_a_server_that_lost_two_rounds_resumes_to_the_same_weights(sites, tmp_path, method):
    overrides = {"continual.method": method, "train.rounds": 2}
    real, checkpoint = MemoryFleet(tmp_path, sites.files, overrides), tmp_path / "run" / CHECKPOINT_FILE
    with pytest.raises(KeyboardInterrupt):
        real.run(stop_after=1)
    early = checkpoint.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        real.run(stop_after=2)
    checkpoint.write_bytes(early)
    real.run()
    assert real.said.rounds == 3
    assert largest_difference(real.out, sites.simulated(overrides)) == 0


def test_a_client_that_is_revoked_before_the_start_has_no_say_in_the_classes(sites, tmp_path):
    wrong = write_classes(tmp_path / "wrong.npz", ["stray"])
    real = MemoryFleet(tmp_path, {"hall": sites.files["hall"], "shed": wrong}, {"data.tasks": 1})

    def revoke_once_it_has_joined():
        if "Client shed has joined." in real.said.notes and "shed" in real.clients:
            fleet.revoke(real.server.path, "shed")
            real.switch_off("shed")

    real.on_pause = revoke_once_it_has_joined
    assert sorted(real.run(deadline=10, needs_last_task=False).classes) == [*"012345"]


def test_a_late_client_with_none_of_the_classes_still_gets_its_tier(sites, tmp_path):
    real = MemoryFleet(tmp_path, {name: sites.files[name] for name in ("hall", "porch")})

    def come():
        if is_training(real.traffic[-1][1].message, 0) and "shed" not in real.clients:
            real.switch_on("shed", write_classes(tmp_path / "late.npz", ["unheard"]))

    real.on_pause = come
    real.run(deadline=10)
    assert clients_by_round(real) == [2, 2]
    assert (real.folders["shed"] / "model.safetensors").exists()


def test_a_client_with_other_settings_is_told_which(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files, {"data.tasks": 1})
    real.switch_on("shed", sites.files["shed"], {"train.lr": 0.5, "train.rounds": 9, "runtime.workers": 2})
    real.run(deadline=10, needs_last_task=False)
    difference = "differ in train.lr (0.05 on the server, 0.5 on the client). "
    assert difference in str(real.clients["shed"].refusal)
    assert said(real, "shed cannot join", difference)
    assert clients_by_round(real) == [2]


def test_a_server_cannot_make_a_client_load_a_plugin(sites, tmp_path):
    plugin = tmp_path / "marker.py"
    plugin.write_text("")
    real = MemoryFleet(tmp_path, sites.files)
    with pytest.raises(StillWaiting):
        real.run(overrides={"plugins": [str(plugin)]})
    assert "the source of the plugins" in str(real.clients["hall"].refusal)
    assert not any("marker" in request.message.model_dump_json() for _, request, _ in real.traffic)


def test_both_sides_are_told_of_another_version(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files, {"data.tasks": 1})

    def from_the_future(packet):
        return packet._replace(header=json.dumps(json.loads(packet.header) | {"drod": "99.0.0"}))

    real.tamper = lambda name, request, reply: from_the_future(reply) if name == "shed" else reply
    real.run(deadline=10, needs_last_task=False)
    assert said(real, "shed cannot join", "comes from drod 99.0.0")
    real.clients["shed"].answer(from_the_future(pack("ticket", Result())))
    assert "comes from drod 99.0.0" in str(real.clients["shed"].refusal)


def test_a_client_that_is_added_during_a_run_waits_for_the_next(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files)
    with pytest.raises(KeyboardInterrupt):
        real.run(stop_after=1)
    real.folders["attic"] = fleet.add(real.server.path, "attic", tier=0)
    real.switch_on("attic", sites.files["hall"])
    real.run()
    assert "added after this run began" in str(real.clients["attic"].refusal)
    assert largest_difference(real.out, sites.simulated()) == 0


def test_resuming_with_other_settings_or_another_test_set_is_refused(sites, tmp_path):
    real, test_set = MemoryFleet(tmp_path, sites.files), write_classes(tmp_path / "test.npz", [*"012345"])
    with pytest.raises(KeyboardInterrupt):
        real.run(data=test_set, stop_after=1)
    with pytest.raises(drod.DrodError, match=r"other settings: train\.rounds"):
        real.run(data=test_set, overrides={"train.rounds": 2})
    with pytest.raises(drod.DrodError, match="other data"):
        real.run(data=write_classes(test_set, [*"012345"], seed=1))


def test_a_client_that_comes_back_with_other_images_is_refused_until_it_has_its_own_again(sites, tmp_path):
    real = MemoryFleet(tmp_path, sites.files, {"data.tasks": 1, "train.rounds": 3})
    with pytest.raises(KeyboardInterrupt):
        real.run(stop_after=1)
    real.switch_on("shed", sites.files["porch"])
    with pytest.raises(KeyboardInterrupt):
        real.run(stop_after=1)
    assert said(real, "Client shed cannot join", "not those with which it joined")
    assert "Give it the same --data" in str(real.clients["shed"].refusal)
    real.switch_on("shed", sites.files["shed"])
    real.run()
    assert clients_by_round(real) == [3, 2, 3]
