"""A backbone that is no ResNet: no convolution or running statistics, and weights of one to three axes."""

import math
import subprocess
import sys

import pytest
import tiny
import torch
import torch.nn.functional as F
from pydantic import TypeAdapter
from torch.utils.flop_counter import FlopCounterMode

import drod
from drod.methods.clock import Clock
from drod.nn.backbones import BACKBONES
from drod.nn.backbones.base import CLASSES, Backbone, Exit, Layout, Parameter, Wiring
from drod.nn.engine import TorchKernels
from drod.nn.ladder import Ladder
from drod.nn.merge import Update, merge
from drod.nn.shape import Cost, Shape
from drod.nn.slicing import Selection
from drod.trained.export import Classifier
from drod.trained.model import read_model

MLP = {"model.backbone": "mlp", "model.width": 32}
HEAD = 2


class Mlp(Backbone):
    """Each row of pixels is a token. A branch is cut in whole heads of two channels."""

    stages = (0, 0)

    @property
    def full(self):
        return Shape(stream=(self.width,), hidden=(self.width, self.width), exits=(2,))

    def layout(self, shape):
        widths = {CLASSES: self.classes, "stream": shape.stream[0]}
        widths |= {f"heads{block}": heads for block, heads in enumerate(shape.hidden) if heads}
        return Layout(MlpWiring(self.image_size, shape), widths)


class MlpWiring(Wiring):
    def __init__(self, tokens, shape):
        self.tokens, self.exits = tokens, [Exit(f"exit{depth}", depth, "stream") for depth in shape.exits]
        self.parameters = {
            "stem.weight": Parameter(("stream", 3 * tokens), "weight"),
            "position": Parameter((1, tokens, "stream"), "embedding"),
        }
        for block in (block for block, heads in enumerate(shape.hidden) if heads):
            self.parameters |= {
                f"norm{block}.scale": Parameter(("stream",), "scale"),
                f"up{block}.weight": Parameter((f"heads{block}", HEAD, "stream"), "weight", output_axes=2),
                f"down{block}.weight": Parameter(("stream", f"heads{block}", HEAD), "weight"),
            }
        for head in self.exits:
            self.parameters[f"{head.name}.weight"] = Parameter((CLASSES, "stream"), "weight")
            self.parameters[f"{head.name}.bias"] = Parameter((CLASSES,), "bias")

    def cost(self, widths):
        macs = params = 0
        for axes, role, _ in self.parameters.values():
            params += (count := math.prod(widths.get(axis, axis) for axis in axes))
            macs += count * (role == "weight") * (1 if CLASSES in axes else self.tokens)
        return Cost(macs, params)

    def activations(self, widths):
        return self.tokens * HEAD * sum(widths.values())

    def features(self, weights, images, kernels, train, all_exits):
        x = F.linear(images.transpose(1, 2).flatten(2), weights["stem.weight"]) + weights["position"]
        pooled = []
        for block in range(self.exits[-1].depth):
            if f"up{block}.weight" in weights:
                normed = F.layer_norm(x, x.shape[-1:], weights[f"norm{block}.scale"])
                hidden = F.gelu(F.linear(normed, weights[f"up{block}.weight"].flatten(0, 1)))
                x = x + F.linear(hidden, weights[f"down{block}.weight"].flatten(1))
            for head in self.exits if all_exits else self.exits[-1:]:
                if head.depth == block + 1:
                    pooled.append(x.mean(dim=1))
        return pooled


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(BACKBONES, "mlp", Mlp)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("recipe", [{}, {"method.recipe": "plus"}])
def test_every_tier_learns_and_the_stored_model_opens(recipe, patterns, tmp_path):
    results = tiny.run(patterns, tmp_path, MLP | recipe | {"data.tasks": 1, "train.rounds": 20})
    assert min(tier.class_il for tier in results.tiers) > 50  # chance is 17

    model, images = read_model(tmp_path).model, torch.rand(2, 3, 8, 8)
    classifier = Classifier(model.tier_model(1))
    expected = model.tier_model(1).logits((images - classifier.mean) / classifier.std, TorchKernels())
    torch.testing.assert_close(classifier(images)[0], expected)

    small = model.ladder.layouts[2].widths
    into_small = model.weights["up0.weight"][: small["heads0"], :, small["stream"] :]
    assert bool(into_small.any()) == (not recipe)  # plus nests one way


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("scheme", "method", "geometry"),
    [("fedrolex", "ewc", "drod"), ("fiarse", "bic", "shortcut"), ("scalefl", "derpp", "drod")],
)
def test_other_methods_train_every_parameter(scheme, method, geometry, patterns, tmp_path):
    names = {"method.scheme": scheme, "continual.method": method, "method.geometry": geometry}
    tiny.run(patterns, tmp_path, MLP | names | {"data.tasks": 2, "train.rounds": 1})
    model = read_model(tmp_path).model
    start = model.ladder.layouts[0].initial_weights(drod.load_settings("demo").seed)
    assert not [name for name in start if torch.equal(start[name], model.weights[name])]


def test_the_orthogonal_rule_steps_the_hidden_layers_alone():
    bench, memory = tiny.Bench(MLP | {"method.server": "orthogonal"}), {}
    layout = bench.ladder.layouts[0]
    updates = [Update(layout.initial_weights(1), 1)]
    bench.experiment.rule_for([layout]).aggregate(bench.model.weights, updates, Clock(0, 0, 2, 0), memory)
    assert list(memory) == [f"{layer}.weight" for layer in ("stem", "up0", "down0", "up1", "down1")]


def test_chosen_channels_are_cut_and_merged_across_a_fixed_axis():
    model = tiny.Bench(MLP).model
    layout = model.ladder.network.layout(Shape((3,), (2, 2), (2,)))
    selection = Selection(layout, {"stream": torch.tensor([5, 0, 2]), "heads0": torch.tensor([7, 1])})
    cut = selection.extract(model.weights)
    assert torch.equal(cut["up0.weight"], model.weights["up0.weight"][[7, 1]][:, :, [5, 0, 2]])
    assert torch.equal(cut["position"], model.weights["position"][:, :, [5, 0, 2]])
    merged = merge(model.weights, [Update({name: one + 1 for name, one in cut.items()}, 1, selection)])
    assert sum(int((merged[name] != model.weights[name]).sum()) for name in merged) == layout.cost().params


@pytest.mark.parametrize("overrides", [MLP, {}])
def test_a_ladder_comes_back_from_json_and_counts_as_pytorch_does(overrides):
    bench, adapter = tiny.Bench(overrides), TypeAdapter(Ladder)
    assert adapter.validate_json(adapter.dump_json(bench.ladder)) == bench.ladder
    with FlopCounterMode(display=False) as counter:
        bench.model.tier_model(1).logits(torch.zeros(1, 3, 8, 8), TorchKernels())
    assert counter.get_total_flops() == 2 * bench.ladder.layouts[1].cost().macs


def test_an_unknown_backbone_is_refused_with_the_nearest_name():
    with pytest.raises(
        drod.DrodError, match=r"model\.backbone cannot be 'resnet-18'\. Did you mean resnet18"
    ):
        drod.plan("demo", overrides={"model.backbone": "resnet-18"})


def test_messages_shapes_and_costs_need_no_pytorch():
    program = """
import sys
sys.modules["torch"] = None
import drod.exchange.rounds, drod.nn.ladder
network = drod.nn.backbones.find_backbone("resnet18")("resnet18", 64, "imagenet", 224, 1000)
print(network.cost(network.full).params)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "11689512"
