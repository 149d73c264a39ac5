from collections import Counter

from hypothesis import given, strategies as st

from drod.inbox.batches import Batch, Change, Holdings, Place
from drod.inbox.copies import Lockbox
from drod.inbox.cover import covered

places = st.builds(Place, st.sampled_from("ab"), st.sampled_from(["fit", "calibration"]))


def numbered(*moves):
    return [Change(bytes([index]) * 16, *move) for index, move in enumerate(moves)]


def new(label, count):
    return [(None, Place(label, "fit"))] * count


@given(
    st.lists(
        st.tuples(st.none() | places, st.none() | places).filter(lambda move: move[0] != move[1]), max_size=20
    )
)
def test_no_row_has_one_or_two_photos_and_no_label_changes(moves):
    changes = numbered(*moves)
    going = covered(changes, str)
    rows = Counter(place for _, *both in going for place in both if place)
    assert min(rows.values(), default=3) >= 3
    aims = {key: (old, new and new.label) for key, old, new in changes}
    assert all(aims[key] == (old, new and new.label) for key, old, new in going)


def test_new_photos_change_their_part_to_hide_an_erasure():
    erasure = (Place("a", "calibration"), None)
    assert Counter(change.new for change in covered(numbered(erasure, *new("a", 5)), str)) == {
        None: 1,
        Place("a", "calibration"): 2,
        Place("a", "fit"): 3,
    }
    assert len(covered(numbered(erasure, *new("a", 1), *new("b", 3)), str)) == 3


def test_a_photo_of_a_retired_class_is_hidden_by_those_of_any_class_in_its_part():
    class_of = {"a": "a", "gone": None}.get
    leaving = [(Place("gone", part), None) for part in ("fit", "calibration")]
    assert not covered(numbered(*leaving), class_of)
    changes = numbered(*leaving, *new("a", 3))
    assert set(changes) - set(covered(changes, class_of)) == {changes[1]}


def test_a_lost_total_is_not_repeated_without_one_of_its_photos():
    sent = numbered(*new("a", 5))
    assert covered(sent, str, sent) == sent
    assert not covered(sent[1:], str, sent)
    assert len(covered(numbered(*new("a", 7))[1:], str, sent)) == 6


def test_a_batch_comes_back_from_its_sealed_copy_under_that_secret_alone():
    changes = numbered((None, Place("é\n", "held out")), (Place("a", "fit"), Place("b", "fit")), (None, None))
    batch = Batch("0123abcd-1", "0123abcd-1", 2, changes, members=["hall"])
    sealed = Lockbox("secret").seal(batch.to_bytes(), batch.id)
    assert Batch.from_bytes(Lockbox("secret").open(sealed, batch.id)) == batch
    assert Lockbox("other").open(sealed, batch.id) is Lockbox("secret").open(sealed, "0123abcd-2") is None


def test_a_correction_does_not_bring_back_a_photo_whose_batch_was_removed():
    first = Batch("1", "1", 0, numbered(*new("a", 1)))
    second = Batch("2", "2", 0, numbered((Place("a", "fit"), Place("b", "fit"))))
    assert list(Holdings.of([first, second]).places.values()) == [Place("b", "fit")]
    assert not Holdings.of([second]).places
