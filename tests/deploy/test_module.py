"""`drod.load`."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import drod
from drod.methods.experiment import assemble
from drod.nn.backbones import BACKBONES
from drod.nn.model import GlobalModel
from drod.trained.model import TrainedModel, write_model


@pytest.fixture
def photos(tmp_path):
    generator = torch.Generator().manual_seed(0)
    paths = [tmp_path / f"{number}.png" for number in range(4)]
    for path in paths:
        Image.fromarray(torch.randint(256, (20, 30, 3), generator=generator, dtype=torch.uint8).numpy()).save(
            path
        )
    return paths


def check_agrees_with_predict(run, tier, photos):
    model = drod.load(run, tier=tier)
    images = torch.stack([model.preprocess(photo) for photo in photos])
    assert torch.equal(images[0], model.preprocess(Image.open(photos[0])))
    probabilities, labels = model(images).softmax(dim=1).max(dim=1)
    predictions = drod.predict(run, photos, tier=tier)
    assert [model.classes[label] for label in labels] == [one.label for one in predictions]
    assert probabilities.tolist() == pytest.approx([one.probability for one in predictions], abs=1e-4)
    return model, images


@pytest.mark.parametrize("tier", [0, 1])
def test_a_trained_tier_agrees_with_predict_and_every_parameter_has_a_gradient(finished, tier, photos):
    model, images = check_agrees_with_predict(finished, tier, photos)
    model(images).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("backbone", [name for name in BACKBONES if name != "resnet34"])
def test_every_backbone_can_be_fine_tuned_and_saved(backbone, photos, tmp_path):
    ladder = assemble(drod.load_settings("demo", {"model.backbone": backbone, "model.width": 12})).ladder(2)
    whole = GlobalModel.initial(ladder, ladder.layouts[0].initial_weights(seed=0))
    write_model(tmp_path, TrainedModel(whole, ("ant", "bee"), "pad"))
    model, images = check_agrees_with_predict(tmp_path, 1, photos)
    before, labels, losses = model(images), torch.tensor([0, 1, 0, 1]), []
    optimiser = torch.optim.SGD(model.train().parameters(), lr=1e-5)
    for _ in range(2):
        optimiser.zero_grad()
        losses.append(F.cross_entropy(model(images), labels))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)  # a fresh deep network's gradient is huge
        optimiser.step()
    assert losses[1] < losses[0]

    after, fresh = model.eval()(images), drod.load(tmp_path, tier=1)
    assert torch.equal(fresh(images), before)
    assert not torch.equal(after, before)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    fresh.load_state_dict(torch.load(tmp_path / "weights.pt"))
    torch.save(model, tmp_path / "whole.pt")
    for other in (fresh, copy.deepcopy(model), torch.load(tmp_path / "whole.pt", weights_only=False)):
        assert torch.equal(other(images), after)


def test_mistakes_are_named(finished, tmp_path):
    with pytest.raises(drod.DrodError, match="no tier 3"):
        drod.load(finished, tier=3)
    with pytest.raises(drod.DrodError, match=r"in \[0, 1\]"):
        drod.load(finished)(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))
    with pytest.raises(drod.DrodError, match="Cannot read"):
        drod.load(finished).preprocess(tmp_path / "absent.png")


def test_a_frozen_run_is_refused_with_what_to_use_instead():
    (model,) = sorted((Path(__file__).parents[1] / "samples" / "frozen").rglob("model.safetensors"))[:1]
    with pytest.raises(drod.DrodError, match=r"ONNX files .* drod\.export"):
        drod.load(model.parent)
