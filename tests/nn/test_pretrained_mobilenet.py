import huggingface_hub.constants
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from months import FIRST, train, write_colours
from PIL import Image
from safetensors.torch import load_file
from toy_mobilenet import STAGES, write_weights

import drod
import drod.fleet
from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.api import resolve_settings
from drod.nn.backbones import MobileNetV2
from drod.nn.engine import TorchKernels
from drod.nn.layers import NORM_EPS, TrainMode
from drod.nn.model import TierModel, training_outputs
from drod.nn.pretrained.source import fetch, network_settings
from drod.nn.pretrained.survey import survey, with_own_moments
from drod.nn.tensors import under
from drod.settings.model import DEFAULT_WEIGHTS
from drod.trained.model import read_model
from drod.trained.pretrained import read_pretrained


def timm_features(state, x):
    def layer(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        x = F.conv2d(x, weight, None, stride, weight.shape[-1] // 2, groups=x.shape[1] // weight.shape[1])
        parts = (state[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(x, *parts)

    x = F.relu6(layer(x, "conv_stem", "bn1", 2))
    x = F.relu6(layer(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1"))
    x = layer(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for stage, (_, blocks, stride) in enumerate(STAGES, start=1):
        for block in range(blocks):
            home = f"blocks.{stage}.{block}"
            branch = F.relu6(layer(x, f"{home}.conv_pw", f"{home}.bn1"))
            branch = F.relu6(layer(branch, f"{home}.conv_dw", f"{home}.bn2", 1 if block else stride))
            branch = layer(branch, f"{home}.conv_pwl", f"{home}.bn3")
            x = x + branch if block else branch
    return F.relu6(layer(x, "conv_head", "bn2")).mean(dim=(2, 3))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("mobilenet"))


def starting_from(name):
    return {"model.pretrained": name} | network_settings(name)


def assert_same_function(name):
    x = torch.randn(3, 3, 40, 40, generator=torch.Generator().manual_seed(1))
    found = {}
    for reorder in (False, True):
        settings = drod.load_settings("paper", starting_from(name) | {"model.reorder": reorder})
        model = read_pretrained(settings, Display())
        head = {"exit16.weight": torch.zeros(1), "exit16.bias": torch.zeros(1)}
        folded = model.layout.wiring.fold(model.weights | head, model.statistics)
        (found[reorder],) = model.layout.wiring.features(folded, x, TorchKernels(), None, all_exits=False)
    expected = timm_features(load_file(fetch(settings.model, Display())), x)
    torch.testing.assert_close(found[False], expected, rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(found[True].sort().values, expected.sort().values, rtol=1e-2, atol=1e-2)
    assert not torch.allclose(found[True], expected, atol=0.05)


def test_rescaling_and_reordering_keep_the_function(weights):
    assert_same_function(weights)


@pytest.mark.slow
def test_the_hubs_weights_keep_their_function(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    assert_same_function(DEFAULT_WEIGHTS)


def in_training(model, images):
    """The features under the batch's own statistics, and those statistics."""
    statistics = model.layout.initial_statistics()
    train = TrainMode(statistics, momentum=1.0, eps=NORM_EPS)
    outputs = training_outputs(model.layout, model.weights, images, TorchKernels(), train, all_exits=False)
    return outputs.features, statistics


def test_after_the_survey_training_sees_the_pretrained_features(weights):
    model = read_pretrained(drod.load_settings("paper", starting_from(weights)), Display())
    head = {"exit16.weight": torch.zeros(1, 160), "exit16.bias": torch.zeros(1)}
    model = TierModel(model.layout, model.weights | head, model.statistics)
    images = 1 + 2 * torch.randn(16, 3, 40, 40, generator=torch.Generator().manual_seed(0))
    pretrained = model.features(images, TorchKernels())
    fitted = with_own_moments(model, under("moments", survey(model, images)))

    def error(features):
        return float((features - pretrained).norm() / pretrained.norm())

    assert error(fitted.features(images, TorchKernels())) < 0.01
    assert error(in_training(fitted, images)[0]) < 0.02
    assert error(in_training(model, images)[0]) > 0.2


def test_a_channels_use_is_its_variance_times_its_readers_squared_weights():
    network = MobileNetV2("mobilenetv2", 8, "imagenet", 32, 2)
    layout = network.layout(network.full)
    weights = layout.initial_weights(0)
    # BatchNorm gives the first stream's channels the variances 1 and 4, and block 0 reads them at 3 to 1.
    weights["stem.project.scale"] = torch.tensor([1.0, 2.0])
    weights["block0.expand.weight"] = torch.tensor([3.0, 1.0]).repeat(12, 1)[:, :, None, None]
    images = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    _, statistics = in_training(TierModel(layout, weights, {}), images)
    assert survey(TierModel(layout, weights, statistics), images)["use/stream0"].tolist() == pytest.approx(
        [9 / 13, 4 / 13], abs=0.01
    )


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("is_secure", [False, True])
def test_a_run_sorts_channels_by_the_clients_images(tmp_path, weights, is_secure):
    settings = starting_from(weights) | {
        "data.image_size": 16,
        "data.tasks": 1,
        "train.lr": 1e-30,
        "fleet.clients": [3, 0],
        "privacy.secure_aggregation": is_secure,
        "continual.method": "er_lda",
    }
    results = train(write_colours(tmp_path / "data", FIRST), tmp_path / "run", settings)
    guessed = read_pretrained(results.config, Display()).weights["block3.depthwise.weight"][:, 0, 0, 0]
    found = read_model(tmp_path / "run").model.weights["block3.depthwise.weight"][:, 0, 0, 0]
    torch.testing.assert_close(found.sort().values, guessed.sort().values, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(found, guessed)


def write_noise(root, side):
    rng = np.random.default_rng(0)
    for name in ("ant", "bee"):
        (root / name).mkdir(parents=True)
        for number in range(8):
            Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).save(
                root / name / f"{number}.png"
            )
    return str(root)


@pytest.mark.parametrize(
    ("side", "given", "expected"),
    [
        (64, {}, DEFAULT_WEIGHTS),
        (32, {}, ""),
        (64, {"data.image_size": 32}, ""),
        (64, {"model.width": 16}, ""),
        (64, {"model.pretrained": ""}, ""),
    ],
)
def test_photos_start_from_mobilenet_unless_small_or_given_a_network(tmp_path, side, given, expected):
    model = resolve_settings(None, write_noise(tmp_path, side), given, Display()).model
    assert (model.pretrained, model.backbone) == (expected, "mobilenetv2" if expected else "resnet18")


def test_without_the_hub_a_run_stops_at_once_and_names_both_ways_out(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(DrodError, match=r"model\.pretrained=FILE.*from nothing"):
        drod.run(data=write_noise(tmp_path / "data", 64), out=tmp_path / "run")
    with pytest.raises(DrodError, match=r"model\.pretrained=FILE.*from nothing"):
        drod.fleet.init(tmp_path / "fleet", data=tmp_path / "data")
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "fleet").exists()
