from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from plain import PlainResNet, clear_of_the_kinks
from tiny import CLASSES, Bench, random_batch, shard

import drod
from drod.methods import ClientRule, Clock, register
from drod.nn.tensors import corner, prefixed, under
from drod.trained.checkpoint import read_checkpoint
from drod.trained.local.rule_runner import RuleRunner
from drod.trained.local.trainer import Trainer
from drod.trained.rounds.checks import reply_fault

pytestmark = pytest.mark.usefixtures("no_report")

EXACT = {"runtime.kernels": "reference"}
MIXUP = {"plugins": [str(Path(__file__).parents[2] / "examples" / "mixup.py")], "method.client": "mixup"}


def trainer_for(bench, request):
    parts = (bench.experiment, bench.ladder, bench.runtime.kernels, request)
    return Trainer(*parts, torch.ones(CLASSES, dtype=torch.bool), RuleRunner(*parts, {}))


def assert_trained_alike(trainer, plain):
    for name, expected in plain.weights().items():
        ours = corner(trainer.outcome()[f"weights/{name}"], expected.shape)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def stopped_after(rounds, data, out, overrides):
    with pytest.raises(KeyboardInterrupt):
        tiny.run(data, out, overrides, tiny.Notes(stop_after=rounds))
    return read_checkpoint(out)


@pytest.mark.parametrize("drawn", [0, 1])
def test_fedprox_adds_mu_times_the_distance_from_the_rounds_start_to_each_gradient(drawn):
    bench = Bench(EXACT | {"method.client": "fedprox", "options.fedprox.mu": 20, "train.lr": 0.01})
    clear_of_the_kinks(bench.model.weights)
    trainer = trainer_for(bench, bench.request())
    plain = PlainResNet(bench.ladder.shapes[drawn], CLASSES).load_prefix(bench.model.weights)
    start = {name: weight.detach().clone() for name, weight in plain.weights().items()}
    for seed in range(3):
        batch = random_batch(20, seed)
        trainer.step(drawn, batch)
        plain.zero_grad()
        F.cross_entropy(plain(batch.images), batch.labels).backward()
        for name, weight in plain.weights().items():
            weight.data -= 0.01 * (weight.grad + 20 * (weight.data - start[name]))
    assert_trained_alike(trainer, plain)


def test_feature_distillation_adds_the_cosine_distance_to_the_teachers_slice():
    bench = Bench(EXACT | {"continual.method": "feature_distill", "train.lr": 0.01})
    old = bench.ladder.layouts[0].initial_weights(seed=1)
    trainer = trainer_for(bench, bench.request(extra=prefixed("companions/teacher", old)))
    student, teacher = (
        PlainResNet(bench.ladder.shapes[1], CLASSES).load_prefix(one) for one in (bench.model.weights, old)
    )
    features = []
    for network in (student, teacher):
        network.head.register_forward_pre_hook(lambda _, inputs: features.append(F.normalize(inputs[0])))
    batch = replace(random_batch(20), classes=tiny.classes(4, 5))
    loss = F.cross_entropy(student(batch.images), batch.labels)
    teacher(batch.images)
    loss = loss + 5 * 2 * (1 - (features[0] * features[1].detach()).sum(dim=1)).mean()  # √(4 old / 1 new) = 2
    loss.backward()
    torch.optim.SGD(student.parameters(), 0.01).step()
    assert float(trainer.step(1, batch)) == pytest.approx(loss.item(), rel=1e-5)
    assert_trained_alike(trainer, student)
    torch.testing.assert_close(under("statistics/1", trainer.outcome()), student.statistics())


class TestScaffold:
    SETTINGS = EXACT | {"method.client": "scaffold", "method.scheme": "fedavg", "train.lr": 0.01}

    def trained(self, labels, own, fleet, clock=None, **overrides):
        """A client of tier 0 whose controls are `own` everywhere, in the second round of its task."""
        bench = Bench(self.SETTINGS | {"continual.method": "finetune"} | overrides)
        own, fleet = (
            {f"client/control/{name}": torch.full_like(w, value) for name, w in bench.model.weights.items()}
            for value in (own, fleet)
        )
        request = replace(bench.request(extra=prefixed("shared", fleet)), clock=clock or Clock(0, 1, 2, 1))
        state = replace(bench.empty_state, kept=own | {"task_start": torch.tensor(0)})
        return bench, request, *bench.client().handle(request, shard(labels), state)

    def test_a_step_adds_the_fleets_control_and_takes_off_the_clients(self):
        _, _, plain, _ = self.trained([0, 1] * 4, own=0, fleet=0)
        _, _, corrected, _ = self.trained([0, 1] * 4, own=2, fleet=5)
        for name, weight in under("weights", plain.tensors).items():
            torch.testing.assert_close(corrected.tensors[f"weights/{name}"], weight - 0.01 * (5 - 2))

    def test_the_new_control_is_the_papers_option_ii(self):
        bench, _, reply, state = self.trained([0, 1] * 12, own=0.2, fleet=0.5)
        for name, x in bench.model.weights.items():
            expected = 0.2 - 0.5 + (x - reply.tensors[f"weights/{name}"]) / (3 * 0.01)
            close = {"atol": 1e-4, "rtol": 1e-4}
            torch.testing.assert_close(state.kept[f"client/control/{name}"], expected, **close)
            torch.testing.assert_close(
                reply.tensors[f"shared/client/control/{name}"], expected - 0.2, **close
            )
        assert not [name for name in state.kept if "total" in name]

    def test_a_control_from_an_earlier_task_is_dropped(self):
        replies = [self.trained([0, 1] * 4, own, 0, Clock(1, 1, 2, 3))[2] for own in (0, 2)]
        assert tiny.same_tensors(*(reply.tensors for reply in replies))

    @pytest.mark.parametrize("scheme", ["fjord", "heterofl"])
    def test_the_servers_control_is_the_mean_over_all_who_hold_a_weight(self, patterns, tmp_path, scheme):
        """Half of the clients take part in a round, and the run stops in its second task."""
        partly = {"fleet.clients": [2, 2, 2], "fleet.participation": 0.5, "train.rounds": 3}
        state = stopped_after(5, patterns, tmp_path, self.SETTINGS | partly | {"method.scheme": scheme})
        current = [client.kept for client in state.clients if client.kept.get("task_start") == 3]
        assert 3 <= len(current) < 6
        for key, control in state.server.shared.items():
            total, holders = torch.zeros_like(control), torch.zeros_like(control)
            for kept in current:
                corner(total, kept[key].shape).add_(kept[key])
            for layout in state.server.model.ladder.layouts:
                corner(holders, layout.sizes[key.split("/")[-1]]).add_(2)
            torch.testing.assert_close(control, total / holders, atol=1e-5, rtol=1e-4)
        assert state.server.shared["client/control/stem.weight"].any()

    def test_a_real_server_rejects_a_reply_with_a_missing_or_wild_control(self):
        bench, request, reply, _ = self.trained([0, 1] * 4, own=0, fleet=0)
        key = "shared/client/control/stem.weight"

        def fault(tensors):
            faulty = replace(reply, tensors=tensors)
            return reply_fault(request, faulty, bench.ladder.layouts[0], bench.experiment.continual)

        assert fault(reply.tensors) is None
        assert "lacks" in fault({name: one for name, one in reply.tensors.items() if name != key})
        assert "shape" in fault(reply.tensors | {key: torch.zeros(1)})
        assert "diverged" in fault(reply.tensors | {key: reply.tensors[key] + 1e9})

    @pytest.mark.parametrize("scheme", ["fedrolex", "fiarse"])
    def test_a_scheme_whose_slices_move_is_refused(self, scheme):
        with pytest.raises(drod.DrodError, match=f"scaffold cannot run under {scheme}"):
            Bench(self.SETTINGS | {"method.scheme": scheme})


def test_mixup_blends_new_images_and_their_losses_and_leaves_replayed_ones():
    batch, rng = replace(random_batch(8), parts=(6, 2)), np.random.default_rng(3)
    mixed = Bench(MIXUP).experiment.client_rules["client"].change_batch(batch, np.random.default_rng(3))
    share, partners = rng.beta(1, 1), [*rng.permutation(6), 6, 7]
    torch.testing.assert_close(mixed.images, share * batch.images + (1 - share) * batch.images[partners])
    logits = torch.randn(8, CLASSES, generator=torch.Generator().manual_seed(0))
    own, other = (F.cross_entropy(logits, labels) for labels in (batch.labels, batch.labels[partners]))
    torch.testing.assert_close(mixed.cross_entropy(logits), share * own + (1 - share) * other)


@register("test_feature_means")
class FeatureMeans(ClientRule):
    """Keeps a running total of features, and sends marks that show where each value came from."""

    keeps: ClassVar = {"total": ("features",), "rounds": (1,)}
    sends: ClassVar = {"sums": ("classes", "features"), "tier": (1,)}

    def extra_loss(self, step):
        step.kept["total"] += step.features.sum(dim=0)
        pull = F.mse_loss(step.features, step.shared["sums"][step.batch.labels])
        return 0.01 * pull + 1e-6 * step.kept["total"].sum()

    def end_round(self, end):
        end.kept["rounds"] += 1
        sums = F.one_hot(end.fresh.labels, len(end.classes.current)).T.float() @ end.features(end.fresh)
        return {"sums": sums / len(end.fresh), "tier": torch.tensor([end.tier + 1])}

    def combine(self, means, old, shares):
        return {"sums": means["sums"], "tier": old["tier"] + means["tier"]}


@pytest.mark.parametrize(
    "method",
    [{}, {"method.scheme": "fedrolex"}, {"method.geometry": "depth", "fleet.compression": True}],
    ids=["fjord", "fedrolex", "depth"],
)
def test_each_tier_has_its_own_tensors_at_its_own_width_through_a_restart(method, patterns, tmp_path):
    overrides = {"method.client": "test_feature_means", "data.tasks": 1, "train.rounds": 3} | method
    stopped_after(2, patterns, tmp_path / "broken", overrides)
    for name in ("whole", "broken"):
        tiny.run(patterns, tmp_path / name, overrides)
    whole, broken = (read_checkpoint(tmp_path / name) for name in ("whole", "broken"))
    assert tiny.same_tensors(whole.to_stored()[1], broken.to_stored()[1])
    assert [float(whole.server.shared[f"client/tier/{tier}"]) for tier in range(3)] == [3, 6, 9]
    assert [float(client.kept[f"client/rounds/{tier}"]) for tier, client in enumerate(whole.clients)] == [
        3
    ] * 3
    smallest = whole.server.model.ladder.layouts[2]
    width = smallest.widths[smallest.wiring.exits[-1].inputs]
    filled = whole.server.shared["client/sums/2"].any(dim=0)
    assert 0 < filled.sum() <= width + 2 * (method.get("method.scheme") == "fedrolex") < len(filled) + 1


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"change_batch": lambda self, batch, rng: None}, "must return the batch"),
        ({"change_batch": lambda self, b, rng: replace(b, images=b.images[:1])}, "must keep the batch's"),
        ({"extra_loss": lambda self, step: step.features.sum(dim=1)}, "must be a scalar"),
        ({"extra_loss": lambda self, step: step.shared["other"]}, "Declare the name in `sends`"),
        ({"extra_loss": lambda self, step: step.companions["old"]}, "empty until end_task"),
        ({"adjust_gradients": lambda self, gradients, step: gradients}, "in place"),
        ({"end_round": lambda self, end: {}}, "lacks mark"),
        ({"end_round": lambda self, end: {"mark": torch.ones(3)}}, r"shape \(2,\)"),
        ({"end_round": lambda self, end: {"mark": torch.zeros(2) / 0}}, "not finite"),
        ({"combine": lambda self, means, old, shares: {"mark": old["mark"] / 0}}, "combine is not finite"),
        ({"combine": lambda self, means, old, shares: None}, "must be a dict of mark"),
    ],
)
def test_a_hooks_mistake_is_named(hooks, message, patterns, tmp_path):
    body = {"sends": {"mark": (2,)}, "end_round": lambda self, end: {"mark": torch.ones(2)}} | hooks
    register("test_mistaken")(type("Mistaken", (ClientRule,), body | {"__module__": __name__}))
    with pytest.raises(drod.DrodError, match=message):
        tiny.run(patterns, tmp_path, {"method.client": "test_mistaken"})


@pytest.mark.parametrize("kernels", ["reference", "fast"])
class TestChangesInPlace:
    def trained(self, kernels, base=ClientRule, **hooks):
        register("test_in_place_" + base.__name__)(type("InPlace", (base,), hooks | {"__module__": __name__}))
        setting = "method.client" if base is ClientRule else "continual.method"
        bench = Bench({setting: "test_in_place_" + base.__name__, "runtime.kernels": kernels})
        return bench.client().handle(bench.request(), shard([0, 1] * 8), bench.empty_state)[0].tensors

    def test_one_before_the_forward_pass_counts(self, kernels):
        def in_place(self, batch, rng):
            batch.images[:, 0] = 0
            return batch

        def copied(self, batch, rng):
            return replace(batch, images=batch.images.index_fill(1, torch.tensor([0]), 0))

        changed = self.trained(kernels, change_batch=in_place)
        assert tiny.same_tensors(changed, self.trained(kernels, change_batch=copied))
        assert not tiny.same_tensors(changed, self.trained(kernels))

    def test_one_after_it_is_refused(self, kernels):
        def loss(self, logits, batch):
            batch.images[:, 0] = 0
            return batch.cross_entropy(logits)

        with pytest.raises(drod.DrodError, match=r"in place.*change_batch"):
            self.trained(kernels, drod.methods.ER, loss=loss)


@pytest.mark.usefixtures("no_report")
def test_the_example_of_prototypes_learns(patterns, tmp_path):
    example = {"plugins": [MIXUP["plugins"][0].replace("mixup", "prototypes")], "method.client": "prototypes"}
    longer = {"data.tasks": 1, "model.width": 8, "train.rounds": 8, "train.recalibrate": True}
    assert tiny.run(patterns, tmp_path, example | longer).fleet.class_il > 50  # chance is 17
