"""The same network gives the same features, however it was exported."""

import numpy as np
import onnx
import pytest
import toy_encoders as toy
from frozen.test_encoders import QUIET, features_of
from onnx import TensorProto, helper

import drod
from drod.frozen import graphs
from drod.frozen.encoders import cache_folder, has_changed, prepare
from drod.frozen.features import STEPS, open_session, read_encoder

IMAGES = toy.photos(["a", "b"], 3)[0]
FILTERS = np.random.default_rng(0).normal(size=(40, 3, 4, 4)).astype(np.float32) / 4
BIAS = np.random.default_rng(1).normal(size=40).astype(np.float32) / 2


def node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(), [output], **attributes)


def export(before=(), after=(), filters=FILTERS, outputs=None, constants=None, **form):
    """`before` leads from x to pixels, and `after` from map to the outputs."""
    nodes = [
        *before,
        node("Conv", f"{'pixels' if before else 'x'} filters bias", "sums", strides=[4, 4]),
        node("Tanh", "sums", "map"),
        *(after or [node("GlobalAveragePool", "map", "mean"), node("Flatten", "mean", "y")]),
    ]
    constants = {name: np.array(value) for name, value in (constants or {}).items()}
    model = toy.graph(nodes, {"filters": filters, "bias": BIAS} | constants, **form)
    del model.graph.output[:]
    for name, shape in (outputs or {"y": ("N", 40)}).items():
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    return model


POOL = node("GlobalAveragePool", "map", "mean")
TOKENS = [node("Reshape", "map to", "rows"), node("Transpose", "rows", "tokens", perm=[0, 2, 1])]
ONE = {"shape": (1, 3, 8, 8), "outputs": {"y": (1, 40)}}
BYTE = {"byte": np.float32(255)}
EXPORTS = {
    "a batch of one": export(after=[POOL, node("Reshape", "mean to", "y")], constants={"to": [1, 40]}, **ONE),
    "a batch of one throughout": export(
        after=[POOL, node("Reshape", "mean flat", "row"), node("Reshape", "row to", "y")],
        constants={"flat": [40], "to": [1, 40]},
        **ONE,
    ),
    "channels last": export([node("Transpose", "x", "pixels", perm=[0, 3, 1, 2])], shape=("N", 8, 8, 3)),
    "tokens and a pooled output": export(
        after=[
            *TOKENS,
            POOL,
            node("Flatten", "mean", "pooler_output"),
            node("Exp", "pooler_output", "logits"),
        ],
        constants={"to": [0, 40, -1]},
        outputs={"logits": ("N", 40), "tokens": ("N", 4, 40), "pooler_output": ("N", 40)},
    ),
    "tokens alone": export(after=TOKENS, constants={"to": [0, 40, -1]}, outputs={"tokens": ("N", 4, 40)}),
    "a map": export(after=[node("Identity", "map", "y")], outputs={"y": ("N", 40, 2, 2)}),
    "its own rescaling": export([node("Div", "x byte", "pixels")], constants=BYTE),
    "a rescaling in its weights": export(filters=FILTERS / 255),
    "uint8": export(
        [node("Cast", "x", "real", to=TensorProto.FLOAT), node("Div", "real byte", "pixels")],
        constants=BYTE,
        kind=TensorProto.UINT8,
    ),
}


@pytest.fixture(scope="module")
def expected():
    blocks = (IMAGES / 255).reshape(6, 2, 4, 2, 4, 3)
    features = np.tanh(np.einsum("nayxbc,fcyb->naxf", blocks, FILTERS) + BIAS).mean(axis=(1, 2))
    return features / np.linalg.norm(features, axis=1, keepdims=True)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_networks_features_also_under_a_head(tmp_path, expected, name):
    encoder = prepare(toy.save(EXPORTS[name], tmp_path / "e.onnx"), 8, QUIET)
    np.testing.assert_allclose(features_of(encoder, IMAGES) / STEPS, expected, atol=1e-3)
    stored = onnx.load_model_from_string(read_encoder(cache_folder(), encoder))
    assert any(own.op_type == "Scan" for own in stored.graph.node) == ("throughout" in name)
    whole = graphs.with_head([stored], np.eye(40, dtype=np.float32), np.zeros(40, np.float32), 8)
    pixels = IMAGES.transpose(0, 3, 1, 2).astype(np.float32) / 255
    logits, *_ = open_session(whole.SerializeToString(), 1).run(None, {"images": pixels})
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_weights_beside_the_file_are_part_of_it_but_none_elsewhere(tmp_path, expected):
    def save(model):
        (tmp_path / "e.onnx.data").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "e.onnx", save_as_external_data=True, location="e.onnx.data")
        return str(tmp_path / "e.onnx")

    encoder = prepare(save(export()), 8, QUIET)
    np.testing.assert_allclose(features_of(encoder, IMAGES) / STEPS, expected, atol=1e-3)
    assert not has_changed(encoder)
    save(model := export(filters=-FILTERS))
    assert has_changed(encoder)
    model.graph.initializer[0].external_data[0].value = "../e.onnx.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/e.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(drod.DrodError, match="must lie in its own folder"):
        prepare(str(tmp_path / "inner/e.onnx"), 8, QUIET)
