"""Each fast kernel against the reference in float64."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings, strategies as st
from plain import clear_of_the_kinks
from tiny import Bench, random_batch

from drod.nn.engine import TorchKernels
from drod.nn.engine.kernels import Norm
from drod.nn.engine.runtime import has_amx
from drod.nn.engine.simd import SimdKernels, convolution, vectors
from drod.nn.layers import Unit
from drod.nn.model import training_pass

needs_amx = pytest.mark.skipif(not has_amx(), reason="needs a processor with AMX")


def as_images(x):
    """Lanes back to [N, channels, H, W]."""
    if isinstance(x, torch.Tensor):
        return x
    images = x.values.unflatten(3, (vectors.LANES, -1)).permute(1, 3, 2, 4, 0).flatten(2, 3).flatten(0, 1)
    return images[: x.images, : x.channels].unflatten(2, (x.side, x.side))


def random_unit(images, inputs, outputs, side, kernel, stride, relu):
    """A unit, and its input, residual, weight, scale, shift, statistics and output gradient."""
    unit = Unit("unit", "in", "out", kernel, stride, -(-side // stride), relu)
    out, weight = (images, outputs, unit.side, unit.side), (outputs, inputs, kernel, kernel)
    sizes = [(images, inputs, side, side), out, weight, (outputs,), (outputs,), (2, outputs), out]
    generator = torch.Generator().manual_seed(0)
    return unit, [torch.randn(size, generator=generator) for size in sizes]


def run_unit(kernels, unit, tensors, with_residual, dtype):
    x, residual, weight, scale, shift, running, seed = (tensor.to(dtype).clone() for tensor in tensors)
    leaves = [leaf.requires_grad_() for leaf in (x, weight, scale, shift, *[residual][:with_residual])]
    added = kernels.activations(residual) if with_residual else None
    out = as_images(
        kernels.train(unit, kernels.activations(x), added, weight, Norm(scale, shift, running, 0.1, 1e-5))
    )
    with torch.no_grad():
        added = kernels.activations(residual.detach()) if with_residual else None
        inferred = kernels.infer(
            unit, kernels.activations(x.detach()), added, weight.detach(), shift.detach()
        )
    return [out, running, as_images(inferred), *torch.autograd.grad(out, leaves, seed.to(out.dtype))]


def without_gradient_at_the_kinks(unit, tensors, with_residual):
    """Rounding may tip an output that is almost at a kink of the ReLU, so none flows back through those."""
    linear = replace(unit, relu=False, ceiling=math.inf)
    out = run_unit(TorchKernels(torch.float64), linear, tensors, with_residual, torch.float64)[0]
    is_near = (out.abs() < 1e-3) | ((out - unit.ceiling).abs() < 1e-3)
    return [*tensors[:-1], tensors[-1].masked_fill(is_near, 0)]


@settings(max_examples=60)
@given(
    images=st.integers(3, 40),
    inputs=st.integers(1, 20),
    outputs=st.integers(1, 20),
    side=st.integers(1, 11),
    kernel_and_stride=st.sampled_from([(3, 1), (3, 1), (3, 2), (1, 1), (1, 2), (7, 2)]),
    relu=st.booleans(),
    with_residual=st.booleans(),
)
@example(images=7, inputs=19, outputs=21, side=6, kernel_and_stride=(3, 2), relu=False, with_residual=False)
@example(images=64, inputs=64, outputs=45, side=12, kernel_and_stride=(3, 1), relu=False, with_residual=True)
@example(images=32, inputs=37, outputs=101, side=4, kernel_and_stride=(3, 1), relu=False, with_residual=True)
@example(images=32, inputs=101, outputs=37, side=4, kernel_and_stride=(3, 1), relu=False, with_residual=True)
@example(images=20, inputs=70, outputs=128, side=4, kernel_and_stride=(3, 1), relu=False, with_residual=False)
def test_a_compiled_unit_equals_the_reference(
    images, inputs, outputs, side, kernel_and_stride, relu, with_residual
):
    unit, tensors = random_unit(images, inputs, outputs, side, *kernel_and_stride, relu)
    tensors = without_gradient_at_the_kinks(unit, tensors, with_residual)
    found = run_unit(SimdKernels(), unit, tensors, with_residual, torch.float32)
    expected = run_unit(TorchKernels(torch.float64), unit, tensors, with_residual, torch.float64)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + 1e-3


@given(
    images=st.integers(3, 40),
    channels=st.integers(1, 20),
    side=st.integers(1, 9),
    stride=st.integers(1, 2),
    with_residual=st.booleans(),
)
def test_a_depthwise_unit_with_a_capped_relu_equals_the_reference(
    images, channels, side, stride, with_residual
):
    unit, tensors = random_unit(images, channels, channels, side, 3, stride, relu=True)
    unit, tensors[2] = replace(unit, depthwise=True, ceiling=0.7), tensors[2][:, :1]
    tensors = without_gradient_at_the_kinks(unit, tensors, with_residual)
    expected = run_unit(TorchKernels(torch.float64), unit, tensors, with_residual, torch.float64)
    for kernels in (SimdKernels(), TorchKernels(torch.float32, torch.channels_last)):
        found = run_unit(kernels, unit, tensors, with_residual, torch.float32)
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + 1e-3


def whole_numbers(tensors):
    """So small that bf16 holds them, and their convolutions, exactly."""
    return [(tensor / 1.7).trunc().clamp(-1, 1) for tensor in tensors]


@needs_amx
@settings(max_examples=100)
@given(
    images=st.integers(1, 70),
    inputs=st.integers(1, 70),
    outputs=st.integers(1, 70),
    side=st.integers(1, 11),
    kernel_and_stride=st.sampled_from([(3, 1), (3, 2), (1, 1), (1, 2), (7, 2)]),
)
@example(images=33, inputs=3, outputs=17, side=37, kernel_and_stride=(7, 2))
@example(images=16, inputs=128, outputs=97, side=1, kernel_and_stride=(3, 2))
def test_the_three_products_on_amx_are_exact_on_whole_numbers(
    images, inputs, outputs, side, kernel_and_stride
):
    unit, tensors = random_unit(images, inputs, outputs, side, *kernel_and_stride, relu=False)
    assert_exact_in_bf16(unit, tensors)


@given(
    images=st.integers(1, 40), channels=st.integers(1, 20), side=st.integers(1, 9), stride=st.integers(1, 2)
)
def test_the_depthwise_products_in_bf16_are_exact_on_whole_numbers(images, channels, side, stride):
    unit, tensors = random_unit(images, channels, channels, side, 3, stride, relu=False)
    tensors[2] = tensors[2][:, :1]
    assert_exact_in_bf16(unit := replace(unit, depthwise=True, relu=True, ceiling=2.0), tensors)
    x, _, weight, _, bias, *_ = whole_numbers(tensors)
    kernels = SimdKernels(torch.bfloat16)
    found = as_images(kernels.infer(unit, kernels.activations(x), None, weight, bias))
    assert torch.equal(found.float(), F.conv2d(x, weight, bias, stride, 1, groups=channels).clamp(0, 2))


def assert_exact_in_bf16(unit, tensors):
    x, _, weight, *_, seed = whole_numbers(tensors)
    side = x.shape[2]
    leaves = [leaf.double().requires_grad_() for leaf in (x, weight)]
    y = F.conv2d(*leaves, None, unit.stride, unit.kernel // 2, groups=len(weight) if unit.depthwise else 1)
    expected = [y, *torch.autograd.grad(y, leaves, seed.double())]

    def stored(lanes):
        return lanes.values.view(torch.uint16).numpy()

    x, seed, y, to_x = map(
        SimdKernels(torch.bfloat16).activations, (x, seed, seed + torch.nan, x + torch.nan)
    )
    convolution.convolve(stored(y), unit, stored(x), weight.numpy(), side)
    convolution.input_gradient(stored(to_x), unit, stored(seed), weight.numpy(), side)
    to_weight = convolution.weight_gradient(unit, stored(seed), stored(x), weight.numpy(), side)
    for ours, theirs in zip(
        (as_images(y), as_images(to_x), torch.from_numpy(to_weight)), expected, strict=True
    ):
        assert torch.equal(ours.double(), theirs)


@needs_amx
@given(
    images=st.integers(8, 40),
    channels=st.integers(1, 40),
    side=st.integers(1, 6),
    ceiling=st.sampled_from([math.inf, 0.7]),
    relu=st.booleans(),
    with_residual=st.booleans(),
)
def test_a_unit_on_amx_equals_float64(images, channels, side, ceiling, relu, with_residual):
    """On whole numbers, so that no rounding comes before the ReLU's kink."""
    unit, tensors = random_unit(images, 20, channels, side, 3, 1, relu)
    unit, tensors[:3] = replace(unit, ceiling=ceiling), whole_numbers(tensors[:3])
    found = run_unit(SimdKernels(torch.bfloat16), unit, tensors, with_residual, torch.float32)
    expected = run_unit(TorchKernels(torch.float64), unit, tensors, with_residual, torch.float64)
    # After a residual, the gradient's gate is the stored output, and some of that rounds up to the ceiling.
    error = 0.1 if with_residual and relu and ceiling < math.inf else 0.01
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= error * (theirs.norm() + theirs.numel() ** 0.5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@given(
    images=st.integers(8, 20),
    inputs=st.integers(2, 48),
    outputs=st.integers(2, 48),
    side=st.integers(1, 6),
    kernel_and_stride=st.sampled_from([(3, 1), (3, 2), (1, 1), (1, 2), (7, 2)]),
)
@example(images=8, inputs=16, outputs=32, side=1, kernel_and_stride=(3, 2))
@example(images=8, inputs=45, outputs=22, side=1, kernel_and_stride=(7, 2))
def test_pytorch_units_equal_float64_down_to_one_pixel(
    dtype, error, layout, images, inputs, outputs, side, kernel_and_stride
):
    """Without a ReLU, whose kink would turn bf16's rounding into large errors."""
    unit, tensors = random_unit(images, inputs, outputs, side, *kernel_and_stride, relu=False)
    found = run_unit(TorchKernels(dtype, layout), unit, tensors, True, torch.float32)
    expected = run_unit(TorchKernels(torch.float64), unit, tensors, True, torch.float64)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= error * (theirs.norm() + theirs.numel() ** 0.5)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"method.geometry": "shortcut"},
        {"method.scheme": "scalefl"},
        {"model.backbone": "mobilenetv2", "model.width": 32, "data.image_size": 16},
        {"model.backbone": "resnet50", "model.stem": "imagenet", "data.image_size": 36},
    ],
)
@pytest.mark.parametrize("kernels", [SimdKernels(), TorchKernels(torch.float32, torch.channels_last)])
def test_whole_networks_have_the_reference_gradients(overrides, kernels):
    bench = Bench({"model.width": 8} | overrides)
    layout, batch = bench.ladder.layouts[1], random_batch(21, size=bench.settings.data.image_size)

    def gradient(kernels):
        weights = {
            # At full scale, sixteen untrained bottlenecks blow rounding errors up to several percent.
            name: kernels.working_copy(weight / 10 if "conv3.scale" in name else weight).requires_grad_()
            for name, weight in clear_of_the_kinks(layout.initial_weights(0)).items()
        }
        exits = training_pass(
            layout, weights, layout.initial_statistics(), batch.images, kernels, all_exits=True
        )
        loss = sum(batch.cross_entropy(logits) for logits in exits)
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(weights.values()))])

    found, expected = gradient(kernels), gradient(TorchKernels())
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("overrides", [{}, {"model.stem": "imagenet", "model.width": 9}])
@pytest.mark.parametrize(
    "kernels",
    [
        TorchKernels(torch.bfloat16, torch.channels_last),
        pytest.param(SimdKernels(torch.bfloat16), marks=needs_amx),
    ],
)
def test_bf16_keeps_master_weights_and_statistics_in_float32(kernels, overrides):
    bench = Bench({"model.width": 8, "data.image_size": 16} | overrides)
    layout, images = bench.ladder.layouts[0], random_batch(32, size=16).images
    weights = {name: weight.requires_grad_() for name, weight in layout.initial_weights(0).items()}
    statistics = layout.initial_statistics()
    [rough] = training_pass(layout, weights, statistics, images, kernels)
    [exact] = training_pass(layout, weights, layout.initial_statistics(), images, TorchKernels())
    assert 0 < (rough - exact).norm() < 0.1 * exact.norm()
    gradients = torch.autograd.grad(rough.sum(), list(weights.values()))
    assert {tensor.dtype for tensor in (rough, *gradients, *statistics.values())} == {torch.float32}


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=needs_amx)])
def test_nan_is_not_lost_in_the_relu(dtype):
    kernels, images = SimdKernels(dtype), torch.full((2, 1, 2, 2), torch.nan)
    out = kernels.infer(
        Unit("unit", "in", "out", 1, 1, 2),
        kernels.activations(images),
        None,
        torch.ones(1, 1, 1, 1),
        torch.zeros(1),
    )
    assert as_images(out).isnan().all()


def lanes_when_compiled():
    return vectors.LANES


def test_code_that_was_cached_for_other_lanes_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    for lanes in (16, 8):
        monkeypatch.setattr(vectors, "LANES", lanes)
        assert vectors.compiled()(lanes_when_compiled)() == lanes
    assert list(tmp_path.rglob("*.nbc"))
