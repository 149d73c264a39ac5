"""A round of the default for photos, in drod and in plain PyTorch.

Both run the same sub-models on the same number of images, and the teacher on the batches of tier 0's clients.
Only drod's times include augmenting, sending, merging and the server's step.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.federation import CLASSES, InTurn, drod_rounds
from benchmarks.race import race
from drod import Settings, load_settings
from drod.cli.terminal import print_line, print_table
from drod.data.photo_settings import photo_settings
from drod.methods.experiment import assemble
from drod.nn.engine.runtime import choose_runtime, has_bf16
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


class PlainClient:
    """A dense network for each tier, and the teacher with its BatchNorm folded in."""

    def __init__(self, settings: Settings, tuned: bool, compiled: bool) -> None:
        self._device, size = choose_runtime(settings).device, settings.data.image_size
        self._autocasts = tuned and has_bf16(self._device)
        place = {
            "device": self._device,
            "memory_format": torch.channels_last if tuned else torch.contiguous_format,
        }
        shapes = assemble(settings).ladder(CLASSES).shapes
        bodies, teacher = (
            [PlainMobileNet(shape).to(**place) for shape in shapes],
            PlainMobileNet(shapes[0]).eval(),
        )
        for unit in [module for module in teacher.modules() if isinstance(module, Unit)]:
            unit[0], unit[1] = nn.utils.fuse_conv_bn_eval(unit[0], unit[1]), nn.Identity()
        self._heads = [nn.Linear(body.features, CLASSES, device=self._device) for body in bodies]
        self._optimisers = [
            torch.optim.SGD([*body.parameters(), *head.parameters()], settings.train.lr, foreach=True)
            for body, head in zip(bodies, self._heads, strict=True)
        ]
        networks = [*bodies, teacher.to(**place)]
        *self._bodies, self._teacher = (
            torch.compile(one, dynamic=False) if compiled else one for one in networks
        )
        self._images = torch.randn(2 * settings.train.batch, 3, size, size).to(**place)
        self._labels = torch.randint(CLASSES, (len(self._images),), device=self._device)

    def step(self, tier: int, is_taught: bool) -> None:
        with torch.autocast(self._device.type, torch.bfloat16, self._autocasts):
            features = self._bodies[tier](self._images)
            loss = F.cross_entropy(self._heads[tier](features), self._labels)
            if is_taught:
                with torch.no_grad():
                    taught = self._teacher(self._images)
                loss = loss - F.cosine_similarity(features, taught[:, : features.shape[1]]).mean()
        self._optimisers[tier].zero_grad()
        loss.backward()
        self._optimisers[tier].step()


def plain_rounds(
    settings: Settings, tuned: bool, compiled: bool = False, side_by_side: bool = False
) -> Iterator[object]:
    """With `side_by_side`, each core trains a client of its own. Otherwise all work on one."""
    runtime, budgets = choose_runtime(settings), settings.fleet.budgets
    workers = runtime.workers if side_by_side else 1
    threads = runtime.workers * runtime.threads // workers
    torch.set_num_threads(threads)
    torch.compiler.config.recompile_limit = 64  # the networks share their code, and each needs its own graph
    idle: SimpleQueue[PlainClient] = SimpleQueue()
    for _ in range(workers):
        idle.put(client := PlainClient(settings, tuned, compiled))
        for tier in range(len(budgets)):
            client.step(tier, is_taught=True)
            client.step(tier, is_taught=False)

    def train(own: int) -> None:
        client = idle.get()
        for tier in InTurn().draw_tiers(own, budgets, _STEPS, None):
            client.step(tier, is_taught=own == 0)
        idle.put(client)

    with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=[threads]) as pool:
        while True:
            yield
            list(pool.map(train, settings.fleet.members().values()))


def default_for_photos(settings: Settings) -> Settings:
    """On random weights, which cost the same."""
    chosen = photo_settings(_PHOTOS, len(settings.fleet.members())) | {"data.crop_padding": 25}
    own = {"model.pretrained": "", "method.scheme": "in_turn", "train.rounds": 1000}
    return load_settings(settings, {"method.recipe": "plus"} | chosen | own)


def compare(settings: Settings, repeats: int) -> None:
    settings = default_for_photos(settings)
    plain = partial(plain_rounds, settings)
    tuned = "autocast, channels-last" if has_bf16(choose_runtime(settings).device) else "channels-last"
    contenders = {
        "plain fp32": partial(plain, tuned=False),
        f"plain, {tuned}": partial(plain, tuned=True),
        "the same, a client on each core": partial(plain, tuned=True, side_by_side=True),
        "torch.compile": partial(plain, tuned=True, compiled=True),
        "torch.compile, a client on each core": partial(plain, tuned=True, compiled=True, side_by_side=True),
        "drod": partial(drod_rounds, settings, _STEPS * settings.train.batch),
    }
    times = race(contenders, repeats)
    print_table(
        ["Contender", "Seconds a round", "Against plain fp32", "Peak GB", "Warm-up s"],
        (
            [
                name,
                f"{time.lap:.2f}",
                time.against(times["plain fp32"]),
                f"{time.peak_bytes / 1e9:.2f}",
                f"{time.warm_up:.1f}",
            ]
            for name, time in times.items()
        ),
    )
    fastest = min((time for name, time in times.items() if name != "drod"), key=lambda time: time.lap)
    print_line(f"drod is {times['drod'].against(fastest)} as fast as the fastest plain PyTorch.")
