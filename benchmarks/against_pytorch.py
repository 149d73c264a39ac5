"""A round's steps in drod and in plain PyTorch. Only drod's times include augmenting, sending and merging."""

import time
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.federation import CLASSES, InTurn, drod_rounds
from benchmarks.plain import BASELINE, Step, Tuning, plain_contenders
from benchmarks.race import own_process, race
from drod import Settings, load_settings
from drod.cli.terminal import print_line, print_table
from drod.methods.experiment import assemble
from drod.nn.engine.runtime import choose_runtime, has_bf16
from tests.plain import PlainResNet


def tiers_of_a_round(settings: Settings, steps: int) -> list[int]:
    members, budgets = settings.fleet.members().values(), settings.fleet.budgets
    return [tier for own in members for tier in InTurn().draw_tiers(own, budgets, steps, None)]


def plain_client(settings: Settings, tuning: Tuning) -> Step:
    shapes, size = assemble(settings).ladder(CLASSES).shapes, settings.data.image_size
    models = [tuning.placed(PlainResNet(shape, CLASSES)) for shape in shapes]
    optimisers = [torch.optim.SGD(model.parameters(), settings.train.lr) for model in models]
    networks = list(map(tuning.compiled, models))
    images = tuning.placed(torch.randn(2 * settings.train.batch, 3, size, size))
    labels = torch.randint(CLASSES, (len(images),), device=tuning.device)

    def step(tier: int, own: int) -> None:
        with tuning.autocast():
            loss = F.cross_entropy(networks[tier](images), labels)
        optimisers[tier].zero_grad()
        loss.backward()
        optimisers[tier].step()

    return step


def matrix_product_rate(settings: Settings, dtype: torch.dtype) -> float:
    """The best FLOP/s of `torch.matmul` on all the cores or the GPU."""
    runtime = choose_runtime(settings)
    torch.set_num_threads(runtime.workers * runtime.threads)
    size = 8192 if runtime.device.type == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, device=runtime.device, dtype=dtype), []
    for _ in range(6):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def compare(settings: Settings, repeats: int) -> None:
    runtime = choose_runtime(settings)
    steps = 18 if runtime.device.type == "cuda" else 6  # for each client; a multiple of 6 gives the exact mix
    dual = load_settings(settings, {"method.scheme": "in_turn", "train.rounds": 1000})
    width = load_settings(dual, {"method.geometry": "width"})
    images = steps * settings.train.batch
    contenders = plain_contenders(plain_client, width, steps) | {
        "drod, width": partial(drod_rounds, width, images),
        "drod, DROD": partial(drod_rounds, dual, images),
    }
    if runtime.device.type == "cuda":
        graphs = load_settings(dual, {"runtime.cuda_graphs": True})
        contenders["drod, DROD, CUDA graphs"] = partial(drod_rounds, graphs, images)
    times = race(contenders, repeats)

    dtypes = [torch.float32, torch.bfloat16] if has_bf16(runtime.device) else [torch.float32]
    with own_process() as process:
        rates = {dtype: process.submit(matrix_product_rate, settings, dtype).result() for dtype in dtypes}
    tiers, layouts = tiers_of_a_round(width, steps), assemble(width).ladder(CLASSES).layouts
    # Two operations for each multiply-add, and a backward pass of twice the forward.
    flops = sum(6 * layouts[tier].cost().macs * 2 * settings.train.batch for tier in tiers)
    print_line(f"{len(tiers)} steps of {flops / len(tiers) / 1e9:.0f} GFLOP.")
    for dtype, rate in rates.items():
        print_line(f"A matrix product in {dtype} runs at {rate / 1e9:,.0f} GFLOP/s.")
    print_table(
        ["Contender", "ms a step", "Against plain fp32", "Of the best matmul", "Peak GB", "Warm-up s"],
        (
            [
                name,
                f"{1000 * time.lap / len(tiers):.2f}",
                time.against(times[BASELINE]),
                f"{flops / time.lap / max(rates.values()):.0%}",
                f"{time.peak_bytes / 1e9:.2f}",
                f"{time.warm_up:.1f}",
            ]
            for name, time in times.items()
        ),
    )
    plain = min((time for name, time in times.items() if "drod" not in name), key=lambda time: time.lap)
    print_line(f"DROD is {times['drod, DROD'].against(plain)} as fast as the fastest plain PyTorch.")
    print_line(f"DROD takes {times['drod, width'].against(times['drod, DROD'])} the time of width slicing.")
