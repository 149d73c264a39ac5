"""Hand-built ONNX encoders and made-up photos, so that the frozen learner's tests need no download."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import drod
from drod.frozen.checkpoint import read_checkpoint

WIDTHS = (6, 10, 12)
"""Of each encoder alone, largest tier first."""
SIZES = (12, 8, 4)
ROSTER = {"hall": 0, "porch": 1, "shed": 2, "yard": 2}


def graph(nodes, weights=None, shape=("N", 3, 8, 8), output=("N", "D"), opset=17, kind=TensorProto.FLOAT):
    """A model from `x` to `y`."""
    body = helper.make_graph(
        nodes,
        "toy",
        [helper.make_tensor_value_info("x", kind, shape)],
        [helper.make_tensor_value_info("y", kind, output)],
        [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()],
    )
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def projection(size, features, seed=0):
    return np.random.default_rng([seed, size]).normal(size=(3 * size**2, features)).astype(np.float32) / size


def encoder(size, features, seed=0, opset=17, batch="N"):
    """tanh of a random projection of the centred pixels."""
    nodes = [
        helper.make_node("Sub", ["x", "half"], ["centred"]),
        helper.make_node("Flatten", ["centred"], ["row"]),
        helper.make_node("MatMul", ["row", "w"], ["projected"]),
        helper.make_node("Tanh", ["projected"], ["y"]),
    ]
    weights = {"half": np.array(0.5, np.float32), "w": projection(size, features, seed)}
    return graph(nodes, weights, (batch, 3, size, size), (batch, features), opset)


def save(model, path):
    onnx.save(model, path)
    return str(path)


def write_encoders(folder):
    """With three versions of ONNX's operators, and inputs above, at and below the photos' size."""
    parts = zip(SIZES, WIDTHS, (13, 20, 18), strict=True)
    return [save(encoder(size, width, opset=opset), folder / f"e{size}.onnx") for size, width, opset in parts]


def photos(names, per_class, seed=0, noise=110):
    """Images [N, 8, 8, 3] and their names: noisy copies of a smooth pattern that each name decides."""
    coarse = [np.random.default_rng(list(name.encode())).integers(70, 186, (4, 4, 3)) for name in names]
    patterns = np.repeat(np.stack(coarse).repeat(2, axis=1).repeat(2, axis=2), per_class, axis=0)
    images = patterns + np.random.default_rng(seed).integers(-noise, noise, patterns.shape)
    return images.clip(0, 255).astype(np.uint8), np.repeat(names, per_class)


def write_npz(path, train, test):
    np.savez(path, x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])
    return path


def run(encoders, data, out, overrides=None, display=None):
    settings = {"model.encoders": encoders, "runtime.cores": 1} | (overrides or {})
    return drod.run("frozen", data=data, out=out, overrides=settings, display=display)


def totals(folder):
    """A run's sums, with its classes in alphabetical order."""
    state = read_checkpoint(folder)
    order = np.argsort(state.history.classes)
    return {
        name: array if name.endswith("triangle") else array[order]
        for tier, total in enumerate(state.totals)
        for name, array in total.to_arrays(f"{tier}/").items()
    }


def heads(folder):
    state = read_checkpoint(folder)
    return [
        np.vstack([head.weights, head.bias])[:, np.argsort(state.history.classes)] for head in state.heads
    ]


def assert_same_model(first, second):
    np.testing.assert_equal(totals(first), totals(second))
    for ours, theirs in zip(heads(first), heads(second), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
