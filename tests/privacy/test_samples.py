"""Files of format 1, as they were first written. They must keep opening."""

import shutil
from pathlib import Path

import pytest
import toy_encoders as toy

import drod
from drod.fleet import wire
from drod.fleet.client_app.secure import SecureSteps
from drod.fleet.server_app.totals import TotalFiles
from drod.frozen.records import noisy_replies
from drod.privacy.protocol import MaskedTotal

SUM = "0123abcd-1"


@pytest.fixture
def samples(tmp_path):
    return shutil.copytree(Path(__file__).with_name("samples"), tmp_path / "samples")


def test_a_stored_total_opens_with_stored_shares(samples):
    """Its three clients sent [1, -10], [2, -20] and [3, -30]."""
    total, masking = TotalFiles(samples).read(SUM)
    revealed = {}
    for name in "ab":
        shares = SecureSteps(samples / name, drod.Display()).step(
            wire.Unmask(sum=SUM, contributors=tuple("abc"))
        )[1]
        revealed[name] = {key.removeprefix("shares/"): one.tobytes().hex() for key, one in shares.items()}
    masked = MaskedTotal(masking.group, masking.sharers, total.contributors, total.arrays)
    assert masking.codes["sums"].decode(masked.open(revealed)["sums"]).tolist() == [6, -60]


def test_a_stored_noisy_reply_opens(samples):
    reply = noisy_replies(samples / "a")[SUM]
    assert (reply.classes, reply.sums.tolist(), reply.keys.tolist()) == (
        ("ant", "bee"),
        [[1, -2], [3, 4]],
        [7],
    )


@pytest.mark.usefixtures("no_report")
def test_a_stored_private_run_can_be_extended(samples, tmp_path):
    data = toy.write_npz(tmp_path / "new.npz", toy.photos(["cat"], 9), toy.photos(["cat"], 2, seed=1))
    results = drod.extend(
        samples / "run", data=data, out=tmp_path / "more", overrides={"privacy.classes": ["cat"]}
    )
    assert (sorted(results.classes), results.privacy.epsilon) == (["ant", "bee", "cat"], 8)
