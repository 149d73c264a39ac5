import json

import huggingface_hub.constants
import pytest
import torch
import torch.nn.functional as F
from months import FIRST, train, write_colours
from recorder import Recorder
from safetensors.torch import load_file, save_file

import drod
from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.api import resolve_settings
from drod.nn.backbones.convolutional import conv_wiring
from drod.nn.engine import TorchKernels
from drod.nn.model import TierModel
from drod.nn.preprocessing import normalise
from drod.nn.pretrained.source import fetch
from drod.trained.model import read_model
from drod.trained.pretrained import read_pretrained

DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}
WIDTH = 4


def timm_state(backbone):
    """Random weights under timm's names, written out here without the code under test."""
    rng, state = torch.Generator().manual_seed(0), {}

    def add(conv, norm, inputs, outputs, kernel):
        state[f"{conv}.weight"] = torch.randn(outputs, inputs, kernel, kernel, generator=rng)
        state[f"{norm}.weight"] = 0.5 + torch.rand(outputs, generator=rng) / 2
        state[f"{norm}.bias"] = torch.randn(outputs, generator=rng) / 4
        state[f"{norm}.running_mean"] = torch.randn(outputs, generator=rng)
        state[f"{norm}.running_var"] = (1 + torch.rand(outputs, generator=rng)) * inputs * kernel**2
        state[f"{norm}.num_batches_tracked"] = torch.tensor(9)

    add("conv1", "bn1", 3, stream := WIDTH, 7)
    for stage, depth in enumerate(DEPTHS[backbone]):
        for block in range(depth):
            home, width, inputs = f"layer{stage + 1}.{block}", WIDTH << stage, stream
            layers = [(width, 1), (width, 3), (4 * width, 1)] if backbone == "resnet50" else [(width, 3)] * 2
            for number, (outputs, kernel) in enumerate(layers, start=1):
                add(f"{home}.conv{number}", f"{home}.bn{number}", stream, stream := outputs, kernel)
            if inputs != stream:
                add(f"{home}.downsample.0", f"{home}.downsample.1", inputs, stream, 1)
    return state


def timm_features(state, backbone, x):
    def layer(x, conv, norm, stride):
        weight = state[f"{conv}.weight"]
        parts = (state[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *parts)

    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, depth in enumerate(DEPTHS[backbone]):
        for block in range(depth):
            home, stride, branch = f"layer{stage + 1}.{block}", 2 if stage and not block else 1, x
            for number, step in enumerate((1, stride, 1) if backbone == "resnet50" else (stride, 1), start=1):
                branch = layer(branch.relu(), f"{home}.conv{number}", f"{home}.bn{number}", step)
            if f"{home}.downsample.0.weight" in state:
                x = layer(x, f"{home}.downsample.0", f"{home}.downsample.1", stride)
            x = (x + branch).relu()
    return x.mean(dim=(2, 3))


def features(backbone, x):
    head = backbone.layout.wiring.exits[-1]
    width = backbone.layout.widths[head.inputs]
    identity = {f"{head.name}.weight": torch.eye(width), f"{head.name}.bias": torch.zeros(width)}
    return TierModel(backbone.layout, backbone.weights | identity, backbone.statistics).logits(
        x, TorchKernels()
    )


def overrides(weights, backbone="resnet18", width=WIDTH):
    return {
        "model.pretrained": weights,
        "model.backbone": backbone,
        "model.width": width,
        "model.stem": "imagenet",
    }


def read(settings):
    return read_pretrained(drod.load_settings("paper", settings), Display())


def assert_same_function(state, settings):
    x = torch.randn(3, 3, 40, 40, generator=torch.Generator().manual_seed(1))
    expected = timm_features(state, settings["model.backbone"], x)
    plain, reordered = (features(read(settings | {"model.reorder": flag}), x) for flag in (False, True))
    expected *= plain.norm() / expected.norm()
    torch.testing.assert_close(plain, expected, rtol=1e-3, atol=1e-3)
    # Only the order of the last stream shows from outside.
    torch.testing.assert_close(reordered.sort().values, expected.sort().values, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(reordered, expected, atol=0.01)


@pytest.mark.parametrize("backbone", DEPTHS)
def test_rescaling_and_reordering_keep_the_function(tmp_path, backbone):
    save_file(state := timm_state(backbone), tmp_path / "weights.safetensors")
    assert_same_function(state, overrides(tmp_path / "weights.safetensors", backbone))


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_the_hubs_weights_keep_their_function(monkeypatch, backbone):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    settings = overrides(f"timm/{backbone}.a1_in1k", backbone, width=64)
    assert_same_function(load_file(fetch(drod.load_settings("paper", settings).model, Display())), settings)


def test_channels_that_fire_most_often_go_first_and_constant_ones_last(tmp_path):
    state = timm_state("resnet18")
    state["layer1.0.bn1.weight"] = torch.tensor([1.0, -4.0, 1.0, 1.0])
    state["layer1.0.bn1.bias"] = torch.tensor([-1.0, -2.0, 5.0, 0.5])
    state["layer1.0.bn1.running_var"][2] = 0
    state["layer1.0.conv1.weight"][2] = 0
    save_file(state, tmp_path / "weights.safetensors")
    shifts = read(overrides(tmp_path / "weights.safetensors")).weights["block0.conv1.shift"]
    assert shifts.tolist() == [0.5, -2, -1, 5]


def test_a_run_starts_from_the_weights_with_statistics_of_its_own_images(tmp_path):
    save_file(timm_state("resnet18"), tmp_path / "weights.safetensors")
    settings = overrides(tmp_path / "weights.safetensors") | {"train.lr": 1e-12, "data.tasks": 1}
    settings["model.reorder"] = False
    data = write_colours(tmp_path / "data", FIRST)
    for name, measured_again in (("running", False), ("measured", True)):
        train(
            data,
            tmp_path / name,
            settings
            | {
                "train.recalibrate": measured_again,
                "fleet.clients": [1, 0],
                "train.batch": 64,
                "continual.method": "finetune",
            },
        )
    running, measured = (read_model(tmp_path / name).model for name in ("running", "measured"))
    torch.testing.assert_close(running.weights["stem.weight"], read(settings).weights["stem.weight"])
    for ours, expected in zip(running.tiers, measured.tiers, strict=True):
        torch.testing.assert_close(ours.statistics, expected.statistics, rtol=0.01, atol=0.01)


def test_the_presets_rate_gets_a_warning_and_the_chosen_one_none(tmp_path):
    save_file(timm_state("resnet18"), path := tmp_path / "weights.safetensors")
    read_pretrained(
        resolve_settings(None, "cifar10", {"model.pretrained": path}, Display()), display := Recorder()
    )
    assert display.warnings == []
    read_pretrained(drod.load_settings("paper", overrides(path)), display)
    assert display.warnings == ["train.lr=0.1 may undo the pretrained weights. Try 0.025."]
    read_pretrained(drod.load_settings("paper", overrides(path) | {"method.recipe": "plus"}), display)
    assert display.warnings[2:] == [
        "options.orthogonal.stretch=50 may undo the pretrained weights. Try 3.5.",
        "train.one_way=true may undo the pretrained weights. Try false.",
    ]


def test_weights_that_do_not_fit_are_refused_with_the_mend(tmp_path):
    state, path = timm_state("resnet34"), tmp_path / "weights.safetensors"
    save_file(state, path)
    with pytest.raises(
        DrodError, match=r"Set model\.backbone=resnet34, model\.width=4, model\.stem=imagenet"
    ):
        drod.plan("paper", overrides={"model.pretrained": path})
    save_file(state | {"layer1.0.se.fc1.weight": torch.ones(1)}, path)
    with pytest.raises(DrodError, match=r"no place for its layer1\.0\.se"):
        read(overrides(path, "resnet34"))
    path.write_bytes(b"not tensors")
    for name, cause in [
        (path, "not a readable safetensors file"),
        ("timm/resnet18.a1_in1k", "Set model.stem=imagenet"),
        ("timm/resnet18d.ra2_in1k", "names a resnet18d"),
        ("weights.pth", "is a pickle"),
        ("absent/weights.safetensors", "neither a file nor a hub name"),
    ]:
        with pytest.raises(DrodError, match=cause):
            drod.plan("paper", overrides={"model.pretrained": name})


@pytest.mark.parametrize("is_nested", [True, False])
def test_the_stem_gives_what_it_gave_under_the_mean_and_deviation_of_its_config(tmp_path, is_nested):
    save_file(state := timm_state("resnet18"), tmp_path / "model.safetensors")
    scale = {"mean": [0.5, 0.4, 0.0], "std": [0.5, 1, 0.25]}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": scale} if is_nested else scale))
    pixels = torch.randint(256, (2, 9, 9, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    theirs = ((pixels / 255 - torch.tensor(scale["mean"])) / torch.tensor(scale["std"])).permute(0, 3, 1, 2)
    norm = (state[f"bn1.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
    expected = F.batch_norm(F.conv2d(theirs, state["conv1.weight"]), *norm)
    ours = read(overrides(tmp_path) | {"model.reorder": False})
    name = conv_wiring(ours.layout).stem.name
    norm = (*ours.statistics[name], ours.weights[f"{name}.scale"], ours.weights[f"{name}.shift"])
    found = F.batch_norm(F.conv2d(normalise(pixels), ours.weights[f"{name}.weight"]), *norm)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_config_with_no_usable_deviation_is_named(tmp_path):
    save_file(timm_state("resnet18"), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"pretrained_cfg": {"std": [1, 0, 1]}}')
    with pytest.raises(DrodError, match=r"config\.json is not timm's"):
        read(overrides(tmp_path))
