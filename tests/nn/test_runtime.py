import threading

import pytest
import torch

import drod
from drod.methods.experiment import assemble
from drod.nn.engine import TorchKernels, Workers, choose_runtime
from drod.nn.engine.simd import SimdKernels


def runtime(overrides):
    return choose_runtime(drod.load_settings("paper", {"runtime.device": "cpu"} | overrides))


@pytest.mark.parametrize(
    ("cores", "overrides", "workers", "threads"),
    [
        (2, {}, 2, 1),
        (64, {}, 10, 6),
        (64, {"runtime.workers": 3}, 3, 6),
        (8, {"fleet.participation": 0.2}, 2, 4),
    ],
)
def test_cores_go_to_clients_first(monkeypatch, cores, overrides, workers, threads):
    monkeypatch.setattr("drod.nn.engine.runtime.usable_cores", lambda: cores)
    assert (runtime(overrides).workers, runtime(overrides).threads) == (workers, threads)


@pytest.mark.parametrize(
    ("has_bf16", "cores", "kernels"),
    [
        (False, 2, SimdKernels()),
        (False, 64, TorchKernels(torch.float32, torch.channels_last)),
        (True, 2, SimdKernels()),
        (True, 64, TorchKernels(torch.bfloat16, torch.channels_last)),
    ],
)
def test_auto_uses_bf16_only_where_it_pays_on_a_cpu(monkeypatch, has_bf16, cores, kernels):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert runtime({"runtime.cores": cores}).kernels == kernels


@pytest.mark.parametrize(
    ("overrides", "dtype"),
    [
        ({"continual.method": "finetune"}, torch.bfloat16),
        ({"continual.buffer": 20}, torch.bfloat16),
        ({"continual.buffer": 30}, torch.float32),
        ({"continual.method": "finetune", "model.width": 32}, torch.float32),
        ({"continual.method": "finetune", "runtime.precision": "fp32"}, torch.float32),
    ],
)
def test_auto_uses_bf16_for_a_wide_network_on_clients_of_ten_images(monkeypatch, overrides, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    settings = drod.load_settings("paper", overrides | {"runtime.cores": 2, "runtime.device": "cpu"})
    assert choose_runtime(settings, assemble(settings).step_images(10)).dtype == dtype


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float32), ((9, 0), torch.bfloat16)])
def test_auto_uses_bf16_only_where_the_gpu_has_it(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert runtime({"runtime.device": "cuda"}).dtype == dtype


def test_a_missing_gpu_is_refused():
    with pytest.raises(drod.DrodError, match="cuda:99"):
        runtime({"runtime.device": "cuda:99"})


def test_results_come_in_order_whichever_finishes_first():
    second_done = threading.Event()

    def work(job):
        if job == 0:
            assert second_done.wait(timeout=60)
        second_done.set()
        return job

    with Workers(runtime({"runtime.workers": 2})) as workers:
        assert list(workers.map(work, range(9))) == list(range(9))


def test_only_a_few_jobs_are_taken_ahead():
    jobs = iter(range(1000))
    with Workers(runtime({"runtime.workers": 2})) as workers:
        next(workers.map(abs, jobs))
    assert next(jobs) == 5
