import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import tiny
import torch
import torch.nn.functional as F

import drod
from drod.methods.continual import Examples
from drod.methods.continual.icarl import ICaRL, filled_in, herd, nearest_mean
from drod.nn.engine.kernels import TorchKernels
from drod.nn.preprocessing import normalise
from drod.runs.array_file import read_header
from drod.trained.checkpoint import read_checkpoint
from drod.trained.local.buffers import checked_choice

pytestmark = pytest.mark.usefixtures("no_report")

ICARL = {"continual.method": "icarl"}


def test_old_classes_take_the_teachers_sigmoids_and_new_ones_the_labels():
    # Sigmoids of 3/4 for the student and 1/4 for the teacher. The third class has not arrived.
    logits = torch.full((3, 3), math.log(3))
    batch = replace(
        tiny.random_batch(3),
        labels=torch.tensor([1, 0, 0]),
        parts=(2, 1),
        classes=tiny.classes(1, 2, total=3),
        log_prior=torch.zeros(3),
        teacher_logits=-logits,
    )
    one, zero = math.log(4 / 3), math.log(4)
    taught = one / 4 + 3 * zero / 4
    new_class, new_image_of_old_class, replayed = taught + one, one + zero, taught + zero
    assert float(ICaRL().loss(logits, batch)) == pytest.approx(
        (new_class + new_image_of_old_class + replayed) / 3, rel=1e-4
    )


def test_herding_keeps_the_running_mean_near_the_whole_mean():
    # The mean is 4. The running means are 3, 2.5, then 16/3, which beats 5/3 and 3.
    assert herd(torch.tensor([[0.0], [2.0], [3.0], [11.0]]), 3) == [2, 1, 3]


def test_classes_share_the_slots_and_an_old_class_keeps_its_first_images():
    def at(*degrees):
        angles = torch.tensor(degrees).deg2rad()
        return 7 * torch.stack([angles.cos(), angles.sin()], dim=1)

    buffered = Examples(torch.tensor([0, 0, 0]), lambda: at(90.0, 0.0, 45.0))
    fresh = Examples(torch.tensor([1, 1, 1]), lambda: at(0.0, 50.0, 80.0))
    visit = SimpleNamespace(buffered=buffered, fresh=fresh, features=lambda examples: examples.read())
    # The new class's mean is at 44°. After 50°, 80° gives 65° and 0° gives 25°, which is nearer.
    assert ICaRL().choose_buffer(visit, 4).tolist() == [0, 4, 1, 3]


def test_the_linear_layer_picks_the_nearest_mean_and_never_a_class_without_one():
    generator = torch.Generator().manual_seed(0)
    sums, features = torch.randn(3, 5, generator=generator), torch.randn(200, 5, generator=generator)
    nearest = torch.cdist(F.normalize(features), F.normalize(sums)).argmin(dim=1)
    with_gap = torch.cat([sums, torch.zeros(1, 5)])
    assert torch.equal(F.linear(features, *nearest_mean(with_gap)).argmax(dim=1), nearest)


def test_a_class_that_only_a_smaller_tier_has_met_lies_off_the_average_as_it_does_there():
    sums = torch.tensor([[2.0, 0, 0], [0, 0, 3], [0, 0, 0], [0, 0, 0]])
    smaller = torch.tensor([[5.0, 0], [0, 5], [-5, 0], [0, 0]])
    assert filled_in(sums, smaller).tolist() == [[2, 0, 0], [0, 0, 3], [-1, -0.5, 0.5], [0, 0, 0]]


def test_every_tier_answers_a_class_that_only_the_smallest_clients_hold(patterns, tmp_path):
    with np.load(patterns) as data:
        train, test = (data["x_train"], data["y_train"]), (data["x_test"], data["y_test"])
    owners = np.where(train[1] == 5, "c", np.array(list("abc"))[np.arange(len(train[1])) % 3])
    own = {"method.recipe": "plus", "train.prior_correction": False, "data.tasks": 1, "train.rounds": 8}
    overrides = tiny.TINY | ICARL | own | {"model.width": 8, "fleet.roster": {"a": 0, "b": 1, "c": 2}}
    del overrides["fleet.clients"], overrides["train.recalibrate"]
    results = drod.run("demo", data=train, test=test, clients=owners, out=tmp_path, overrides=overrides)
    assert all(tier.test_hits[results.classes.index("5")] for tier in results.tiers)
    assert "estimated their means from a smaller tier's" in " ".join(results.warnings)


def test_scores_and_exports_use_the_class_means(patterns, tmp_path):
    """With room for every image, and a tier that all clients can run, the means are over all the data."""
    # With the statistics of so few steps, all features would be alike, and rounding would pick the mean.
    overrides = {"continual.buffer": 600, "data.tasks": 2, "train.recalibrate": True}
    results = tiny.run(patterns, tmp_path / "run", ICARL | overrides)
    state, data = read_checkpoint(tmp_path / "run"), np.load(patterns)
    trained = state.server.model.with_trained_heads().tier_model(2)
    train, test = (
        F.normalize(trained.features(normalise(torch.from_numpy(data[key])), TorchKernels()))
        for key in ("x_train", "x_test")
    )
    labels = [int(name) for name in results.classes]
    means = F.normalize(torch.stack([train[data["y_train"] == label].mean(dim=0) for label in labels]))
    nearest = torch.cdist(test, means).argmin(dim=1).numpy()
    assert sum(results.tiers[2].test_hits) == (np.array(labels)[nearest] == data["y_test"]).sum()

    images = data["x_test"].transpose(0, 3, 1, 2).astype(np.float32) / 255
    session = onnxruntime.InferenceSession(
        drod.export(tmp_path / "run", tier=2, out=tmp_path / "a.onnx").path
    )
    exported = session.run(None, {session.get_inputs()[0].name: images})[0]
    loaded = drod.load(tmp_path / "run", tier=2)(torch.from_numpy(images)).detach().numpy()
    assert (exported.argmax(axis=1) == nearest).all()
    assert (loaded.argmax(axis=1) == nearest).all()
    assert read_header(tmp_path / "run" / "model.safetensors")["format"] >= 3
    assert tiny.same_tensors(state.server.previous.tier_model(2).weights, trained.weights)


def test_a_tier_that_lacks_a_class_or_any_client_is_warned_of(patterns, tmp_path):
    overrides = {"fleet.clients": [0, 1, 2], "continual.buffer": 3, "train.rounds": 1}
    warnings = " ".join(tiny.run(patterns, tmp_path, ICARL | overrides).warnings)
    assert "No client with images can run tier 0" in warnings
    assert "run tier 1 had no image of some classes" in warnings


def test_the_prior_correction_is_refused():
    with pytest.raises(drod.DrodError, match=r"icarl.*train\.prior_correction=false"):
        tiny.Bench(ICARL | {"method.recipe": "plus"})
    tiny.Bench(ICARL | {"method.recipe": "plus", "train.prior_correction": False})


@pytest.mark.parametrize("chosen", [[0, 0], [0, 1, 2], [4], [-1], [0.0], [[0]], [True, False], None])
def test_a_faulty_choice_for_the_buffer_is_refused(chosen):
    with pytest.raises(drod.DrodError, match="at most 2 different whole numbers, from 0 to 3"):
        checked_choice(chosen, images=4, slots=2)
