"""A MobileNetV2 with random weights, in timm's layout, and the photo settings at a size for tests."""

import torch
from safetensors.torch import save_file

from drod.data.photo_settings import photo_settings
from drod.nn.pretrained.source import network_settings

# Channels at an eighth of the usual width, blocks and stride, from table 2 of Sandler et al.
STAGES = [(3, 2, 2), (4, 3, 2), (8, 4, 2), (12, 3, 1), (20, 3, 2), (40, 1, 1)]


def timm_state():
    """Random weights under timm's names, written out here without the code under test."""
    rng = torch.Generator().manual_seed(0)
    state = {"classifier.weight": torch.ones(9, 160), "classifier.bias": torch.ones(9)}

    def add(conv, norm, inputs, outputs, kernel):
        state[f"{conv}.weight"] = torch.randn(outputs, inputs, kernel, kernel, generator=rng)
        state[f"{norm}.weight"] = 0.5 + torch.rand(outputs, generator=rng) * 1.5
        state[f"{norm}.bias"] = torch.randn(outputs, generator=rng)
        state[f"{norm}.running_mean"] = torch.randn(outputs, generator=rng)
        state[f"{norm}.running_var"] = (1 + torch.rand(outputs, generator=rng)) * inputs * kernel**2

    add("conv_stem", "bn1", 3, 4, 3)
    add("blocks.0.0.conv_dw", "blocks.0.0.bn1", 1, 4, 3)
    add("blocks.0.0.conv_pw", "blocks.0.0.bn2", 4, stream := 2, 1)
    for stage, (outputs, blocks, _) in enumerate(STAGES, start=1):
        for block in range(blocks):
            home = f"blocks.{stage}.{block}"
            add(f"{home}.conv_pw", f"{home}.bn1", stream, 6 * stream, 1)
            add(f"{home}.conv_dw", f"{home}.bn2", 1, 6 * stream, 3)
            add(f"{home}.conv_pwl", f"{home}.bn3", 6 * stream, stream := outputs, 1)
    add("conv_head", "bn2", stream, 160, 1)
    return state


def write_weights(folder):
    save_file(timm_state(), path := folder / "weights.safetensors")
    return str(path)


def as_for_photos(weights):
    """What drod chooses for photos, on 16 pixels and for one round."""
    small = {"data.image_size": 16, "data.crop_padding": 2, "train.rounds": 1, "runtime.kernels": "reference"}
    start = {"model.pretrained": weights} | network_settings(weights)
    return photo_settings(images=120, clients=3) | start | small | {"fleet.budgets": [1, 0.25]}
