import itertools

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from drod.privacy.fixed_point import COUNTS, INTEGERS, REALS, FixedPoint, OutOfRange, Slot, decode, encode
from drod.privacy.primitives import KeyPair, apply_mask, combine, derive_key
from drod.privacy.protocol import Group, MaskedTotal, Member, ProtocolError, route, secure_sum

FORM = {"counts": Slot((2, 3), COUNTS), "loss": Slot((), REALS)}


def values(name):
    return {"counts": np.arange(6).reshape(2, 3) - ord(name), "loss": np.array(ord(name) / 4)}


def until_masked(names="abcde", sharers=None, contributors=None, fewest=3):
    members = {name: Member(name, 3) for name in names}
    group = Group({name: member.keys for name, member in members.items()}, fewest)
    encrypted = route({name: members[name].share(group) for name in sharers or names})
    total, held, masked = MaskedTotal(group, list(encrypted)), {}, {}
    for name, shares in encrypted.items():
        masked[name], held[name] = members[name].mask(shares, encode(values(name), FORM, len(names)))
        if name in (contributors or encrypted):
            total.add(name, masked[name])
    return total, held, masked


@pytest.mark.parametrize(
    ("sharers", "contributors", "helpers"),
    [
        ("abcde", "abcde", "abcde"),
        ("abde", "abde", "abde"),
        ("abcde", "ace", "ace"),
        ("abcde", "abcde", "bde"),
        ("bcde", "bce", "bce"),
    ],
)
def test_the_total_is_that_of_the_contributors_whoever_drops_out(sharers, contributors, helpers):
    total, held, _ = until_masked("abcde", sharers, contributors)
    opened = decode(total.open({name: held[name].reveal(contributors) for name in helpers}), FORM)
    for key in FORM:
        np.testing.assert_array_equal(opened[key], sum(values(name)[key] for name in contributors))


def test_a_reply_that_comes_after_its_pairwise_masks_were_rebuilt_is_still_hidden():
    total, held, masked = until_masked("abcd", contributors="abc")
    revealed = {name: held[name].reveal("abc") for name in "abc"}
    key = KeyPair(combine({name: shares["d"] for name, shares in revealed.items()}, "abcd"))
    assert key.public == total.group.keys["d"].masking
    for peer in "abc":
        apply_mask(masked["d"], derive_key(key.agree(total.group.keys[peer].masking), "pairwise mask"), -1)
    assert (decode(masked["d"], FORM)["counts"] != values("d")["counts"]).all()
    assert all("d" not in held[name].of_seeds for name in "abc")


def test_a_client_gives_shares_of_one_secret_for_each_peer_however_often_it_is_asked():
    _, held, _ = until_masked()
    first = held["a"].reveal("abcd")
    assert held["a"].reveal("dcba") == first
    for others in ("abcde", "abc"):
        with pytest.raises(ProtocolError, match="other contributors"):
            held["a"].reveal(others)


@pytest.mark.parametrize(
    ("names", "fewest", "contributors"),
    [("abc", 3, "ab"), ("abc", 3, "aab"), ("abcde", 5, "abcd"), ("abcdefg", 3, "abc"), ("abc", 3, "abx")],
)
def test_a_client_gives_no_shares_for_too_few_contributors(names, fewest, contributors):
    with pytest.raises(ProtocolError):
        until_masked(names, fewest=fewest)[1]["a"].reveal(contributors)


def test_a_client_keeps_its_own_minimum_and_masks_once():
    with pytest.raises(ProtocolError, match="2 clients, where it takes 3"):
        until_masked(fewest=2)
    with pytest.raises(ProtocolError, match="2 clients, where it takes 3"):
        until_masked("abc", sharers="ab")
    members = {name: Member(name, 3) for name in "abc"}
    group = Group({name: member.keys for name, member in members.items()}, 3)
    shares = route({name: member.share(group) for name, member in members.items()})
    members["a"].mask(shares["a"], {})
    with pytest.raises(ProtocolError, match="used them already"):
        members["a"].mask(shares["a"], {})
    with pytest.raises(ProtocolError, match="shared its secrets already"):
        members["a"].share(group)
    with pytest.raises(ProtocolError, match="not valid"):
        members["b"].mask(shares["c"], {})


def test_a_wrong_share_gives_an_error_and_no_total():
    total, held, _ = until_masked()
    revealed = {name: held[name].reveal("abcde") for name in "abc"}
    with pytest.raises(ProtocolError, match="2 clients"):
        total.open({name: revealed[name] for name in "ab"})
    revealed["b"]["e"] = "0" * 32
    with pytest.raises(ProtocolError, match="do not cancel"):
        total.open(revealed)


def test_masks_are_new_each_time_and_cover_every_bit():
    np.random.seed(0)
    first, second = (until_masked()[2]["a"]["counts"] for _ in range(2))
    assert (first != second).all()
    zeros = {"long": np.zeros(100_000, np.uint32), "wide": np.zeros(50_000, np.uint64)}
    apply_mask(zeros, bytes(32), 1)
    assert zeros["long"][0] == 0xADE0B876  # RFC 8439, appendix A.1, test vector 1
    stream = np.concatenate([array.view(np.uint64) for array in zeros.values()])
    assert len(np.unique(stream)) == len(stream)
    np.testing.assert_allclose(np.unpackbits(stream.view(np.uint8)).reshape(-1, 64).mean(0), 0.5, atol=0.01)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.floats(-1000, 1000), min_size=3, max_size=5))
def test_a_total_is_within_half_a_step_for_each_client(numbers):
    code, named = FixedPoint(32, 13), dict(zip("abcde", numbers, strict=False))
    summed = secure_sum(list(named), lambda name: {"x": np.array([named[name]])}, {"x": Slot((1,), code)}, 3)
    assert abs(summed["x"][0] - sum(numbers)) <= len(numbers) * code.step / 2 + 1e-9


@pytest.mark.parametrize(("code", "sign"), list(itertools.product([COUNTS, INTEGERS], [1, -1])))
def test_the_largest_values_do_not_wrap_and_one_more_is_refused(code, sign):
    largest, form = sign * ((2 ** (code.bits - 1) - 1) // 3), {"x": Slot((), code)}
    assert secure_sum("abc", lambda _: {"x": np.array(largest)}, form, 3)["x"] == 3 * largest
    with pytest.raises(OutOfRange, match="x is outside"):
        secure_sum("abc", lambda _: {"x": np.array(largest + sign)}, form, 3)


@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38, 65536.0])
def test_a_float_out_of_range_is_refused(value):
    with pytest.raises(OutOfRange):
        FixedPoint(32, 13).encode(np.array([0, value], np.float32), clients=4)
