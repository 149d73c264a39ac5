"""A rule in NumPy, in PyTorch and in ONNX."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper

from drod.answers.graph import append_rule
from drod.answers.likeness import class_means, class_totals, marking_blanks, weighted_means
from drod.answers.output import Outputs, read_output
from drod.answers.rule import Rule
from drod.results.schema import Calibration

AXES = (127 * np.eye(3, 2)).astype(np.int8)


def rule(means=AXES, **changes):
    usual = {
        "calibrated": True,
        "images": 99,
        "temperature": 0.5,
        "threshold": 0.8,
        "bend": 0,
        "likeness": 0.7,
    }
    return Rule(Calibration(**usual | changes), means)


def test_answers_worked_by_hand():
    scores = np.float32([[np.log(3), 0], [0, np.log(1.5)], [0, np.log(3)]])
    features = np.float32([[8, 0, 6], [0, 2, 0], [0.8, 0.6, 0]])  # the last is like the class that lost
    answers = rule().answers(Outputs(scores, features))
    np.testing.assert_allclose(answers.probabilities, [[0.9, 0.1], [4 / 13, 9 / 13], [0.1, 0.9]], rtol=1e-5)
    assert (answers.unknown.tolist(), answers.sure.tolist()) == ([False, False, True], [True, False, False])


def test_an_unknown_image_keeps_its_class_and_reaches_no_threshold():
    output = rule().output(np.float32([[0, 300]]), np.float32([[1, 0, 0]]))
    assert output.argmax() == 1
    assert 1 / np.exp(output - output.max()).sum() == pytest.approx(0.5, abs=1e-4)


def test_a_bend_keeps_a_gap_of_four_and_shortens_longer_ones():
    logits = rule(bend=2, temperature=1).output(np.float32([[12, 8]]), np.float32([[1, 0, 0]]))
    np.testing.assert_allclose(logits, [[1, -3]], rtol=1e-6)
    longer = rule(bend=2, temperature=1).output(np.float32([[12, 0]]), np.float32([[1, 0, 0]]))
    np.testing.assert_allclose(longer, [[1, -7]], rtol=1e-6)  # 2 × (√25 − 1)


def test_without_means_a_stored_threshold_is_sure_of_nothing():
    stored = rule(None, bend=None, likeness=None, threshold=0)
    scores = np.float32([[9, 0]])
    answers = stored.answers(Outputs(scores, scores))
    assert (answers.logits.tolist(), answers.sure.any()) == ([[9, 0]], False)
    assert stored.metadata() == {"calibrated": "false", "threshold": "inf"}


def test_means_lack_the_blank_direction_and_a_missing_block_costs_no_likeness():
    small, large = np.array([[3.0, 5], [2, 1]]), np.array([[1.0, 0], [0, 0]])
    means = class_means([small, large], blanks=np.array([[0.0, 2, 0, 1]]))
    assert means.T.tolist() == [[90, 0, 90, 0], [127, 0, 0, 0]]


def test_a_feature_that_varies_little_within_a_class_counts_for_more():
    angles = np.radians([10, -10, 80, 100])
    features = np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1)
    own = Rule(rule().calibration, *weighted_means(*class_totals(features, np.array([0, 0, 1, 1]), 3)))
    usual, unusual = own.likenesses(np.float32([[1, 0.17, 0], [1, 0, 0.17]]))
    assert usual[0] == pytest.approx(1 / (1 + 4 * 0.17**2), abs=0.02)  # two weights are 1
    assert (unusual[0] < 0.25, usual[1] < 0.15, usual[2] < 0.01) == (True, True, True)


@pytest.mark.parametrize("by_distance", [False, True])
@pytest.mark.parametrize("changes", [{}, {"bend": 16}, {"likeness": None}, {"bend": None, "likeness": None}])
def test_onnx_and_pytorch_give_the_same_output(changes, by_distance):
    rng = np.random.default_rng(0)
    features = rng.random((200, 6), np.float32) ** 3
    scores = features[:, :4] * 5
    own = rule((127 * np.eye(6, 4)).astype(np.int8), **changes)
    images = rng.random((200, 3, 2, 2), np.float32) * (np.arange(200) > 9)[:, None, None, None]
    marked = features
    if by_distance:
        own = replace(own, weights=np.int8([16, 12, 16, 14, 4, 2]))
        own = own.with_calibration(likeness=0.4) if own.checks else own
        marked = marking_blanks(features, images).astype(np.float32)
    if changes.get("bend"):
        own = replace(own, class_scales=np.float32([0.5, 1, 2, 3]))
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", n])
            for name, n in zip(names, (4, 6), strict=True)
        ]
        for names in (("s", "f"), ("scores", "features"))
    )
    nodes = [helper.make_node("Identity", [name[0]], [name]) for name in ("scores", "features")]
    graph = helper.make_graph(
        nodes,
        "toy",
        [*inputs, helper.make_tensor_value_info("images", TensorProto.FLOAT, ["N", 3, 2, 2])],
        outputs,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    append_rule(model, own)
    onnx.checker.check_model(model, full_check=True)
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(
        None, {"s": scores, "f": features, "images": images}
    )

    expected = own.answers(Outputs(scores, marked))
    assert expected.unknown[:10].all() == (own.checks and by_distance)
    assert (0.1 < expected.unknown.mean() < 0.9) == own.checks
    for output in (found, own.output(torch.tensor(scores), torch.tensor(marked), torch).numpy()):
        answers = read_output(output, own.metadata())
        np.testing.assert_allclose(answers.logits, expected.logits, atol=1e-4)
        np.testing.assert_equal(answers[1:], expected[1:])
