import pytest
import tiny
import torch
import torch.nn.functional as F
from fleet.sites import write_classes
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import drod
from drod.methods import Shape
from drod.methods.experiment import assemble
from drod.nn.backbones import find_backbone
from drod.nn.engine import TorchKernels, choose_runtime
from drod.nn.engine.simd import SimdKernels
from drod.nn.model import TierModel, training_pass
from drod.trained.model import read_model

both = pytest.mark.parametrize("backbone", ["mobilenetv2", "vit_tiny"])


def network(name, width=64, stem="small", size=32, classes=100):
    return find_backbone(name)(name, width, stem, size, classes)


def ladder_of(preset, overrides):
    return assemble(drod.load_settings(preset, overrides)).ladder(100)


@pytest.mark.parametrize(
    ("backbone", "params", "megamacs"), [("mobilenetv2", 3_504_872, 301), ("vit_tiny", 5_717_416, 1254)]
)
def test_the_imagenet_networks_have_the_sizes_of_timms(backbone, params, megamacs):
    whole = network(backbone, 64, "imagenet", 224, 1000)
    cost = whole.cost(whole.full)
    assert (cost.params, round(cost.macs / 1e6)) == (params, megamacs)


@both
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"method.geometry": "shortcut"},
        {"method.scheme": "scalefl", "model.stem": "imagenet", "data.image_size": 35},
    ],
)
def test_costs_are_those_that_pytorch_counts(backbone, overrides):
    ladder = ladder_of("demo", {"model.backbone": backbone, "model.width": 8} | overrides)
    layout, images = ladder.layouts[1], torch.zeros(2, 3, *[ladder.network.image_size] * 2)
    weights = layout.initial_weights(0)
    with FlopCounterMode(display=False) as counter:
        training_pass(layout, weights, layout.initial_statistics(), images, TorchKernels(), all_exits=True)
    assert layout.cost() == (counter.get_total_flops() / 4, sum(map(torch.numel, weights.values())))


@both
@pytest.mark.parametrize(("preset", "match"), [("laptop", "flops"), ("paper", "params")])
def test_drod_meets_the_budgets_with_a_wider_stream_than_width_slicing(backbone, preset, match):
    settings = {"model.backbone": backbone, "method.match": match}
    ours, sliced = (ladder_of(preset, settings | {"method.geometry": one}) for one in ("drod", "width"))
    for tier in (1, 2):
        costs = [one.layouts[tier].cost()[match == "params"] for one in (ours, sliced)]
        assert costs[0] == pytest.approx(costs[1], rel=0.005)
        assert ours.shapes[tier].stream[-1] > 1.15 * sliced.shapes[tier].stream[-1]


def test_a_transformer_layer_is_pytorchs():
    layout = network("vit_tiny", width=4, size=8).layout(Shape((12,), (3, 20) + (0,) * 22, (2,)))
    generator = torch.Generator().manual_seed(0)
    ours = {name: torch.randn(size, generator=generator) / 2 for name, size in layout.sizes.items()}
    state = {
        f"self_attn.in_proj_{kind}": ours[f"block0.qkv.{kind}"]
        .unflatten(1, (3, 4))
        .transpose(0, 1)
        .flatten(0, 2)
        for kind in ("weight", "bias")
    }
    for theirs, name in (
        ("self_attn.out_proj", "0.project"),
        ("linear1", "1.expand"),
        ("linear2", "1.project"),
    ):
        state[f"{theirs}.weight"] = ours[f"block{name}.weight"].flatten(1)
        state[f"{theirs}.bias"] = ours[f"block{name}.bias"]
    for block in (0, 1):
        state[f"norm{block + 1}.weight"] = ours[f"block{block}.norm.scale"]
        state[f"norm{block + 1}.bias"] = ours[f"block{block}.norm.shift"]
    layer = nn.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu", batch_first=True, norm_first=True)
    layer.load_state_dict(state)

    images = torch.randn(2, 3, 8, 8, generator=generator)
    patches = F.conv2d(images, ours["stem.weight"].view(12, 3, 4, 4), ours["stem.bias"], stride=4)
    tokens = torch.cat([ours["class_token"].expand(2, 1, 12), patches.flatten(2).mT], 1) + ours["positions"]
    expected = F.layer_norm(layer(tokens)[:, 0], (12,), ours["exit2.norm.scale"], ours["exit2.norm.shift"])
    found = TierModel(layout, ours, {}).features(images, TorchKernels())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_mobilenet_block_without_a_shortcut_cannot_be_dropped():
    whole = network("mobilenetv2")
    with pytest.raises(drod.DrodError, match="mobilenetv2 cannot drop the branch of block 0"):
        whole.layout(Shape(whole.full.stream, (0, *whole.full.hidden[1:]), whole.full.exits))


@both
def test_pretrained_weights_are_refused_by_name(backbone):
    with pytest.raises(drod.DrodError, match=rf"do not fit model\.backbone={backbone}"):
        drod.plan("demo", overrides={"model.backbone": backbone, "model.pretrained": "timm/resnet18.a1_in1k"})


@pytest.mark.parametrize(
    ("backbone", "kernels"), [("mobilenetv2", SimdKernels()), ("vit_tiny", TorchKernels())]
)
def test_only_convolutions_get_the_compiled_kernels(backbone, kernels):
    settings = drod.load_settings("demo", tiny.TINY | {"model.backbone": backbone})
    assert choose_runtime(settings).kernels == kernels


@both
def test_bf16_gives_nearly_the_same_logits_in_float32(backbone):
    layout = ladder_of("demo", {"model.backbone": backbone, "method.geometry": "width"}).layouts[1]
    model = TierModel(layout, layout.initial_weights(0), layout.initial_statistics())
    images = tiny.random_batch(4).images
    rough, exact = (model.logits(images, TorchKernels(one)) for one in (torch.bfloat16, torch.float32))
    assert rough.dtype == torch.float32
    assert (rough - exact).norm() < 0.05 * exact.norm()


SHORT = {"model.width": 8, "data.tasks": 2, "train.rounds": 1, "train.batch": 24}
METHODS = [
    pytest.param({"method.recipe": "plus"}, id="plus"),
    *(
        pytest.param(overrides, id="-".join(map(str, overrides.values())), marks=pytest.mark.slow)
        for overrides in (
            {"method.scheme": "fedavg", "method.geometry": "depth", "continual.method": "lwf"},
            {"method.scheme": "heterofl", "method.geometry": "shortcut", "continual.method": "bic"},
            {"method.scheme": "fedrolex", "continual.method": "ewc"},
            {"method.scheme": "fiarse", "fleet.compression": True},
            {"method.scheme": "fiarse", "method.geometry": "width", "options.fiarse.level": "weight"},
            {"method.scheme": "scalefl", "continual.method": "derpp"},
        )
    ),
]


@both
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("overrides", METHODS)
def test_a_run_trains_every_layer(backbone, overrides, patterns, tmp_path):
    tiny.run(patterns, tmp_path, SHORT | {"model.backbone": backbone} | overrides)
    model = read_model(tmp_path).model
    layout = model.ladder.layouts[0]
    start = layout.initial_weights(0)
    assert not [name for name in layout.hidden_weights if torch.equal(start[name], model.weights[name])]


@both
@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_it_learns_and_is_extended_and_exported(backbone, patterns, tmp_path):
    settings = {"model.backbone": backbone, "model.width": 16, "data.tasks": 1, "train.rounds": 30}
    adamw = {"train.optimiser": "adamw", "train.lr": 0.003, "train.batch": 16, "train.recalibrate": True}
    results = tiny.run(patterns, tmp_path / "run", settings | adamw)
    assert min(tier.class_il for tier in results.tiers) > 35  # chance is 17
    for name in ("tier.onnx", "tier.pt2"):
        export = drod.export(tmp_path / "run", tier=1, out=tmp_path / name)
        assert export.accuracy == pytest.approx(results.tiers[1].accuracy_per_image)
    assert (tmp_path / "tier.onnx").stat().st_size <= results.tiers[1].file_bytes

    later = write_classes(tmp_path / "later.npz", ["0", "new"])
    extended = drod.extend(tmp_path / "run", data=later, out=tmp_path / "more", overrides={"train.rounds": 1})
    assert drod.load(tmp_path / "more", tier=2)(torch.rand(1, 3, 8, 8)).shape == (1, 7)
    assert extended.tiers[2].hidden == results.tiers[2].hidden
