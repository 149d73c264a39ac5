"""A round of the default for photos, in drod and in plain PyTorch.

Both run the same sub-models on the same number of images, and the teacher on the batches of tier 0's clients.
Only drod's times include augmenting, sending, merging and the server's step.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.federation import CLASSES, drod_rounds
from benchmarks.plain import BASELINE, Step, Tuning, plain_contenders
from benchmarks.race import race
from drod import Settings, load_settings
from drod.cli.terminal import print_line, print_table
from drod.data.photo_settings import photo_settings
from drod.methods.experiment import assemble
from drod.nn.shape import Shape

# As in a task of Caltech, where a client has about 96 new photos.
_PHOTOS, _STEPS = 2890, 12
_STAGES = [stage for stage, blocks in enumerate((0, 2, 3, 4, 3, 3, 1)) for _ in range(blocks)]
_STRIDED_BLOCKS = (0, 2, 5, 12)


class Unit(nn.Sequential):
    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, relu: bool = True
    ) -> None:
        groups = inputs if kernel == 3 and inputs == outputs else 1
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(outputs), *[nn.ReLU6(inplace=True)] * relu)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class PlainMobileNet(nn.Sequential):
    """Images [N, 3, S, S] to features [N, channels]."""

    def __init__(self, shape: Shape) -> None:
        width = shape.stream[0]
        layers = [nn.Upsample(shape.side, mode="bilinear")] if shape.side else []
        layers += [
            Unit(3, 2 * width, 3, 2),
            Unit(2 * width, 2 * width, 3),
            Unit(2 * width, width, relu=False),
        ]
        for block, stage in enumerate(_STAGES[: shape.exits[-1]]):
            if hidden := shape.hidden[block]:
                kind = nn.Sequential if _STAGES.index(stage) == block else Residual
                filters = Unit(hidden, hidden, 3, 2 if block in _STRIDED_BLOCKS else 1)
                layers.append(
                    kind(Unit(width, hidden), filters, Unit(hidden, shape.stream[stage], relu=False))
                )
                width = shape.stream[stage]
        super().__init__(*layers, Unit(width, 4 * width), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.features = 4 * width


def plain_client(settings: Settings, tuning: Tuning) -> Step:
    """A dense network for each tier, and the teacher with its BatchNorm folded in."""
    ladder, size = assemble(settings).ladder(CLASSES), settings.data.image_size
    shapes = ladder.shapes
    bodies = [tuning.placed(PlainMobileNet(shape)) for shape in shapes]
    heads = [nn.Linear(body.features, CLASSES, device=tuning.device) for body in bodies]
    optimisers = [
        torch.optim.SGD([*body.parameters(), *head.parameters()], settings.train.lr, foreach=True)
        for body, head in zip(bodies, heads, strict=True)
    ]
    teacher = PlainMobileNet(shapes[0]).eval()
    for unit in [module for module in teacher.modules() if isinstance(module, Unit)]:
        unit[0], unit[1] = nn.utils.fuse_conv_bn_eval(unit[0], unit[1]), nn.Identity()
    *networks, teacher = map(tuning.compiled, [*bodies, tuning.placed(teacher)])
    images = tuning.placed(torch.randn(2 * settings.train.batch, 3, size, size))
    labels = torch.randint(CLASSES, (len(images),), device=tuning.device)

    for body, head, layout in zip(bodies, heads, ladder.layouts, strict=True):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            head(body(images))
        assert counter.get_total_flops() == 2 * len(images) * layout.macs

    def step(tier: int, own: int) -> None:
        with tuning.autocast():
            features = networks[tier](images)
            loss = F.cross_entropy(heads[tier](features), labels)
            if own == 0:
                with torch.no_grad():
                    taught = teacher(images)
                loss = loss - F.cosine_similarity(features, taught[:, : features.shape[1]]).mean()
        optimisers[tier].zero_grad()
        loss.backward()
        optimisers[tier].step()

    return step


def default_for_photos(settings: Settings) -> Settings:
    """On random weights, which cost the same."""
    chosen = photo_settings(_PHOTOS, len(settings.fleet.members())) | {"data.crop_padding": 25}
    own = {"model.pretrained": "", "method.scheme": "in_turn", "train.rounds": 1000}
    return load_settings(settings, {"method.recipe": "plus"} | chosen | own)


def compare(settings: Settings, repeats: int) -> None:
    settings = default_for_photos(settings)
    ours = partial(drod_rounds, settings, _STEPS * settings.train.batch)
    times = race(plain_contenders(plain_client, settings, _STEPS) | {"drod": ours}, repeats)
    print_table(
        ["Contender", "Seconds a round", "Against plain fp32", "Peak GB", "Warm-up s"],
        (
            [
                name,
                f"{time.lap:.2f}",
                time.against(times[BASELINE]),
                f"{time.peak_bytes / 1e9:.2f}",
                f"{time.warm_up:.1f}",
            ]
            for name, time in times.items()
        ),
    )
    fastest = min((time for name, time in times.items() if name != "drod"), key=lambda time: time.lap)
    print_line(f"drod is {times['drod'].against(fastest)} as fast as the fastest plain PyTorch.")
