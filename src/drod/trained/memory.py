"""How many bytes a tier takes: in a file, on the wire and in training. A run that cannot fit is refused."""

from collections.abc import Sequence

from drod._utils.machine import require_memory
from drod.answers.rule import RULE_BYTES
from drod.methods.experiment import Experiment
from drod.nn.backbones import CLASSES, Layout
from drod.nn.engine import Runtime
from drod.nn.ladder import Ladder

LIBRARY_BYTES = 460 * 10**6
"""Python, PyTorch's build for CPUs, Numba and Flower in a client, as `benchmarks/memory.py` measures them."""

_FLOAT = 4
# Fitted to that benchmark: `training_bytes` errs on the large side, and a request stays while it is trained.
_TRAINING_SHARE = 0.8
_BUFFER_COPIES = 3
# The global weights, the merge's copy, sums and result, and a checkpoint on its way to the disk.
_SERVER_COPIES = 6
# A client's weights, their gradients, and a finished update that waits for its turn.
_CLIENT_COPIES = 3
# Each layer's output is kept before and after its normalisation.
_ACTIVATION_COPIES = 2
# An upper bound on what an ONNX file holds besides weights: its header, each layer's nodes, and class names.
_FILE_HEADER = 2048
_BYTES_PER_LAYER = 512
_BYTES_PER_CLASS = 32


def file_bytes(layout: Layout, has_rule: bool) -> int:
    """The size of a tier's float32 ONNX file, erring a little on the large side."""
    graph = _BYTES_PER_LAYER * len(layout.hidden_weights) + _BYTES_PER_CLASS * layout.widths[CLASSES]
    rule = RULE_BYTES + (1 + layout.widths[CLASSES]) * (8 + layout.widths[layout.wiring.exits[-1].inputs])
    return _FLOAT * layout.cost().params + graph + _FILE_HEADER + rule * has_rule


def round_bytes(layouts: Sequence[Layout]) -> int:
    """Down and up for a client that runs `layouts`, its own first: its weights, and each one's statistics."""
    statistics = sum(
        2 * layout.widths[group] for layout in layouts for group in layout.wiring.batch_norms.values()
    )
    return 2 * _FLOAT * (layouts[0].cost().params + statistics)


def training_bytes(layout: Layout, images: int) -> int:
    """What one client holds during a step on so many images, in float32."""
    activations = images * layout.activations()
    return _FLOAT * (_CLIENT_COPIES * layout.cost().params + _ACTIVATION_COPIES * activations)


def process_bytes(experiment: Experiment, layout: Layout, tier: int) -> int:
    """The peak of a real client's whole process on a CPU, with a full buffer but without its own images."""
    settings = experiment.settings
    members = zip(experiment.buffer_slots, experiment.client_tiers, strict=True)
    slots = max((slots for slots, own in members if own == tier), default=0)
    return (
        LIBRARY_BYTES
        + round(_TRAINING_SHARE * training_bytes(layout, experiment.step_images(settings.train.batch)))
        + _FLOAT * layout.cost().params
        + _BUFFER_COPIES * slots * 3 * settings.data.image_size**2
    )


def run_bytes(experiment: Experiment, largest: Layout, workers: int, largest_shard: int, images: int) -> int:
    """The peak of a simulated run, without its libraries and its dataset.

    `largest_shard` and `images` cap the batch and the buffers, which cannot outgrow the data.
    """
    settings = experiment.settings
    step = training_bytes(largest, experiment.step_images(largest_shard))
    clients = min(workers, settings.fleet.participants()) * step
    slots = [min(count, images) for count in sorted(experiment.buffer_slots, reverse=True)]
    # A refilled buffer stands beside the old one until its reply is merged. Writing one copies it twice.
    copied = sum(slots[: 2 * workers + 1]) + 2 * slots[0]
    buffers = (min(sum(slots), images) + copied) * 3 * settings.data.image_size**2
    return _FLOAT * _SERVER_COPIES * largest.cost().params + clients + buffers


def check_memory(
    experiment: Experiment, ladder: Ladder, runtime: Runtime, largest_shard: int, images: int
) -> None:
    largest = ladder.layouts[0]
    require_memory(
        run_bytes(experiment, largest, runtime.workers, largest_shard, images),
        f"Training a model of {largest.cost().params:,} parameters",
        "Lower model.width, data.image_size, train.batch, continual.buffer or runtime.workers.",
        available=runtime.memory_bytes(),
    )
