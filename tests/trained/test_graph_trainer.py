"""The logic of CUDA graphs on a CPU, and the graphs themselves where there is a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from drod.nn.engine import Workers
from drod.trained.local.graph_trainer import can_use_graphs

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
REPLAYABLE = [
    {},
    {"continual.method": "derpp"},
    {"method.scheme": "fedavg", "method.geometry": "depth"},
    {
        "method.scheme": "heterofl",
        "method.geometry": "shortcut",
        "train.momentum": 0.5,
        "train.weight_decay": 0.01,
    },
    {"options.fjord.distill": True, "train.prior_correction": True},
    {"train.optimiser": "adamw", "train.lr": 0.001},
]


class Tape(TorchDispatchMode):
    """As strict as a CUDA graph: it keeps kernels, addresses and scalars, and refuses to wait for a value."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        Tape.replays += 1
        renewed = {}

        def renew(value):
            return (
                [renew(item) for item in value] if isinstance(value, list) else renewed.get(id(value), value)
            )

        for function, args, kwargs, result in self.calls:
            again = function(*map(renew, args), **kwargs)
            pairs = zip(result, again, strict=True) if isinstance(result, list | tuple) else [(result, again)]
            renewed |= {id(old): new for old, new in pairs if isinstance(old, torch.Tensor)}


def record_on_tape(work):
    with Tape() as tape:
        work()
    return tape.replay


@pytest.mark.parametrize("overrides", REPLAYABLE)
def test_replayed_steps_equal_fresh_ones_across_clients_and_tasks(overrides):
    bench = tiny.Bench(overrides | {"runtime.kernels": "reference", "continual.buffer": 24})
    eager = bench.client()
    bench.runtime = replace(bench.runtime, new_recorder=lambda: record_on_tape)
    replaying, state, replays_before = bench.client(), bench.empty_state, Tape.replays
    outcomes = []
    for task in range(3):
        images, request = tiny.shard(2 * task + np.arange(35) % 2, seed=task), bench.request(1, task)
        (expected, next_state), (found, found_state) = (
            client.handle(request, images, state) for client in (eager, replaying)
        )
        assert tiny.same_tensors(found_state.to_tensors(), next_state.to_tensors())
        outcomes.append((found, expected))
        state = next_state
    assert all(
        found.loss == expected.loss and tiny.same_tensors(found.tensors, expected.tensors)
        for found, expected in outcomes
    )
    assert Tape.replays > replays_before


@pytest.mark.parametrize(
    "overrides",
    [
        *({"method.scheme": "scalefl"}, {"method.scheme": "fiarse"}, {"continual.method": "bic"}),
        *({"train.schedule": "cosine"}, {"train.warmup": 1}),
    ],
)
def test_a_step_that_changes_with_the_round_or_task_is_never_replayed(overrides):
    assert not can_use_graphs(tiny.Bench(overrides).experiment)


@needs_cuda
@pytest.mark.parametrize("overrides", REPLAYABLE)
def test_cuda_graphs_give_the_weights_of_eager_steps(overrides, patterns, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    for graphs in (False, True):
        on_gpu = {
            "runtime.device": "cuda",
            "runtime.cuda_graphs": graphs,
            "train.batch": 4,
            "train.epochs": 2,
        }
        tiny.run(patterns, tmp_path / str(graphs), overrides | on_gpu)
    torch.testing.assert_close(tiny.final_tensors(tmp_path / "True"), tiny.final_tensors(tmp_path / "False"))


@needs_cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "overrides",
    [{"continual.method": name} for name in ("er", "derpp", "bic", "ewc", "er_ace", "lwf", "joint")]
    + [{"method.scheme": name} for name in ("fedrolex", "fiarse", "scalefl")]
    + [{"method.recipe": "plus"}],
)
def test_every_method_learns_on_a_gpu(overrides, precision, patterns, tmp_path):
    on_gpu = {"runtime.device": "cuda", "runtime.precision": precision, "model.width": 16, "train.rounds": 10}
    tiers = tiny.run(patterns, tmp_path, overrides | on_gpu | {"train.recalibrate": True}).tiers
    # Each task just after it was taught, since what is forgotten later varies by seed. Chance is 50.
    taught = [row[-1] for tier in tiers for row in tier.task_il_matrix]
    assert sum(taught) / len(taught) > 75


@needs_cuda
def test_fp32_on_a_gpu_has_the_precision_of_float32():
    generator = torch.Generator().manual_seed(0)
    images, weight = (torch.randn(size, generator=generator) for size in [(64, 64, 16, 16), (64, 64, 3, 3)])
    expected = torch.conv2d(images.double(), weight.double())
    with Workers(tiny.Bench({"runtime.device": "cuda"}).runtime) as workers:
        [found] = workers.map(lambda _: torch.conv2d(images.cuda(), weight.cuda()).cpu(), [0])
    assert (found - expected).norm() < 1e-5 * expected.norm()  # TF32 is off by 3e-4
