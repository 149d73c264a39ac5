import pytest
import tiny
import torch
from fleet.sites import largest_difference

import drod
from drod.trained.checkpoint import read_checkpoint

pytestmark = pytest.mark.usefixtures("no_report")

FLEET = {"fleet.budgets": [1, 0.25], "fleet.clients": [3, 3], "data.tasks": 1, "train.rounds": 1}
SECURE = {"privacy.secure_aggregation": True}
STILL = {"train.lr": 1e-12}
"""The weights stay as they began, so both runs question their clients about the same model."""


def run_plain_and_secure(data, folder, overrides):
    """The servers' final states."""
    plain = tiny.run(data, folder / "plain", FLEET | overrides)
    secure = tiny.run(data, folder / "secure", FLEET | overrides | SECURE)
    assert plain.privacy is None
    assert (secure.privacy.min_clients, secure.privacy.epsilon) == (3, None)
    return [read_checkpoint(folder / name).server for name in ("plain", "secure")]


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize(
    "method",
    [
        {},
        {"method.scheme": "heterofl", "method.geometry": "width", "data.partition": "dirichlet"},
        {"method.scheme": "fedrolex", "method.geometry": "width"},
        {"method.scheme": "fiarse", "options.fiarse.level": "weight", "method.geometry": "width"},
        {"method.scheme": "scalefl"},
    ],
    ids=lambda method: method.get("method.scheme", "fjord"),
)
def test_a_secure_round_agrees_with_a_plain_one(patterns, tmp_path, method):
    """One round, since further training would magnify the rounding of the secure sum."""
    run_plain_and_secure(patterns, tmp_path, method)
    assert 0 < largest_difference(tmp_path / "plain", tmp_path / "secure") < 1e-4


def test_scaffold_gets_the_plain_control_from_a_secure_round(patterns, tmp_path):
    plain, secure = run_plain_and_secure(patterns, tmp_path, {"method.client": "scaffold"})
    assert (flat(secure.shared) - flat(plain.shared)).norm() < 1e-4 * flat(plain.shared).norm()


def test_ewc_gets_the_plain_fisher_information_from_secure_answers(patterns, tmp_path):
    ewc = {"continual.method": "ewc", "method.scheme": "scalefl", "data.partition": "dirichlet"}
    servers = run_plain_and_secure(patterns, tmp_path, STILL | ewc)
    plain, secure = (flat(server.companions["fisher"]) for server in servers)
    assert (secure - plain).norm() < 0.01 * plain.norm()  # with room for a ReLU that tips in one image


def test_bic_fits_the_plain_correction_from_secure_answers(patterns, tmp_path):
    bic = {"continual.method": "bic", "data.tasks": 2, "continual.buffer": 120, "train.recalibrate": True}
    plain, secure = run_plain_and_secure(patterns, tmp_path, STILL | bic)
    for ours, theirs in zip(secure.model.tiers, plain.model.tiers, strict=True):
        assert (theirs.correction - torch.tensor([[1], [0]])).abs().max() > 0.1
        # The fit stops at a step of 1e-3, so rounding may add one such step.
        torch.testing.assert_close(ours.correction, theirs.correction, rtol=0, atol=0.01)


def test_recalibration_and_icarl_give_the_plain_model_from_secure_answers(patterns, tmp_path):
    run_plain_and_secure(patterns, tmp_path, STILL | {"continual.method": "icarl", "train.recalibrate": True})
    assert largest_difference(tmp_path / "plain", tmp_path / "secure") < 1e-3


def test_a_tier_with_too_few_contributors_is_left_out_with_a_word(patterns, tmp_path):
    results = tiny.run(patterns, tmp_path, FLEET | SECURE | {"fleet.participation": 0.67})
    assert any("were not opened" in warning for warning in results.warnings)


PLUGIN = """
from drod.methods import register
from drod.methods.continual.ewc import EWC
from drod.methods.server_rules.mean import Mean


@register("first_only")
class FirstOnly(Mean):
    def aggregate(self, weights, updates, clock, memory):
        return dict(next(iter(updates)).tensors)


@register("other_answer")
class OtherAnswer(EWC):
    def answer(self, visit):
        return {"labels": visit.fresh.labels}
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plugins") / "needs_replies.py").write_text(PLUGIN)
    return {"plugins": [str(path)]}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fleet.clients": [3, 2]}, "tier 1 has 2. Add clients"),
        ({"fleet.clients": [3, 201]}, "up to 200 clients"),
        ({"fleet.participation": 0.3}, "a round has 2"),
        ({"fleet.compression": True}, "Choose one of the two"),
        ({"privacy.epsilon": 8}, "needs frozen encoders, which use each photo once"),
        ({"method.server": "first_only"}, "first_only .* may need each client's own update"),
        ({"continual.method": "other_answer"}, "other_answer may need each client's own answer"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(patterns, plugin, tmp_path, overrides, message):
    with pytest.raises(drod.DrodError, match=message):
        tiny.run(patterns, tmp_path / "run", FLEET | SECURE | plugin | overrides)
    assert not (tmp_path / "run").exists()


def test_a_change_out_of_range_is_an_error_and_no_wrap(patterns, tmp_path):
    with pytest.raises(drod.DrodError, match="too large for a secure sum"):
        tiny.run(
            patterns, tmp_path, FLEET | SECURE | {"train.lr": 1e6, "train.batch": 64, "continual.buffer": 0}
        )
