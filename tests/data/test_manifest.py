import numpy as np
import pytest
from data.samples import load, names_of, write_images

from drod._utils.errors import DrodError

FILES = ["img/a.png", "img/b.png", "img/e\u0301.png", "img/d.png", "img/e.png"]
PLAIN = """\
path,label,split,client,task,group
img/a.png,café,train,ann,month 10,g1
img/b.png,dog,train,bo,month 2,g2
img/é.png,café,train,bo,month 2,
img/d.png,dog,test,,,g3
img/e.png,café,test,ann,month 10,g3
"""


@pytest.fixture
def manifest(tmp_path):
    write_images(tmp_path, FILES)

    def read(content, **options):
        (tmp_path / "list.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return load(tmp_path / "list.csv", **options)

    return read


def test_every_column_is_read(manifest, tmp_path):
    dataset = manifest(PLAIN)
    np.testing.assert_array_equal(dataset.train.images, write_images(tmp_path, FILES)[:3])
    assert names_of(dataset, dataset.train) == ["café", "dog", "café"]
    assert (dataset.clients, dataset.train.clients.tolist()) == (("ann", "bo"), [0, 1, 1])
    assert (dataset.tasks, dataset.train.tasks.tolist()) == (("month 2", "month 10"), [1, 0, 0])
    assert dataset.test.tasks.tolist() == [-1, 1]
    assert load(tmp_path).fingerprint == dataset.fingerprint


AS_SAVED = {
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "unicode text": PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": PLAIN.encode("cp1252"),
    "old mac line ends": PLAIN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + PLAIN.replace(",", ";"),
    "title": 'Photos; by label, "May",,\n,,,,,\n\n' + PLAIN,
    "empty rows": PLAIN.replace("\n", "\n,,,,,\n\n"),
    "header case": PLAIN.replace("path,label,split,client", "File Path,LABEL,Split,Client ID"),
    "stray spaces": PLAIN.replace(",", " , ").replace("dog", '"dog"'),
    "backslashes and case": PLAIN.replace("img/", ".\\IMG\\"),
    "index column": "".join(f"{row or ''},{line},\n" for row, line in enumerate(PLAIN.splitlines())),
    "rows reversed": "\n".join([PLAIN.splitlines()[0], *PLAIN.splitlines()[:0:-1]]),
    "header repeated": PLAIN + PLAIN.splitlines()[0],
    "wrapped header": PLAIN.replace("group", 'group,"taken\nby"').replace(",", ";"),
    "title with an open quote": '"Photos, May\n' + PLAIN,
    "remarks": PLAIN.replace("group", "group,remark").replace("g1", 'g1,"blurred,\nretake"'),
}


@pytest.mark.parametrize("content", AS_SAVED.values(), ids=AS_SAVED)
def test_it_reads_as_a_spreadsheet_saves_it(manifest, content):
    assert manifest(content).fingerprint == manifest(PLAIN).fingerprint


@pytest.mark.parametrize(
    ("old", "new"), [("dog", "fox"), (",ann,", ",bo,"), ("month 10", "month 1"), ("g2", "g1")]
)
def test_the_fingerprint_covers_every_column(manifest, old, new):
    assert manifest(PLAIN.replace(old, new)).fingerprint != manifest(PLAIN).fingerprint


def test_names_from_a_legacy_encoding_are_shown_for_checking(manifest):
    assert manifest(PLAIN.encode("cp1252")).notes[0].endswith("save it as CSV UTF-8: café.")


def test_paths_in_a_legacy_encoding_are_not_just_called_missing(manifest, tmp_path):
    write_images(tmp_path, ["кот.png"])
    with pytest.raises(DrodError, match="save the manifest as CSV UTF-8"):
        manifest("path,label\nкот.png,cat\n".encode("cp1251"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("task,group", "task,Label", "two columns called"),
        ("b.png", "absent.png", r"do not exist: img/absent.png \(line 3\)"),
        ("b.png,dog", "b.png,", "Line 3 .* has no label"),
        ("train,bo,month 2,g2", "train,,month 2,g2", "Line 3 .* has no client"),
        ("dog,train", "dog,trian", "Line 3 .* has the split trian"),
        ("dog,train", "dog,", "Line 3 .* has no split"),
        ("b.png,dog", "b.png,dog, small", "Line 3 .* has 7 cells under 6 headers"),
        ("b.png,dog", "b.png,#REF!", "Line 3 .* has '#REF!' as its label"),
        ("b.png,dog", 'b.png,"dog\nfox"', "Line 3 .* as its label"),
        ("dog", "???", "Line 3 .* as its label. If letters were lost"),
        ("g2", '"g2', "Line 3 .* is not valid CSV"),
        ("b.png", "a.png", "Lines 2 and 3 .* as both café and dog"),
        ("d.png", "b.png", "Lines 3 and 5 .* put img/b.png in both"),
        ("g3", "g1", "Lines 2 and 5 .* put the group g1 in both"),
        ("test,ann,month 10", "test,ann,month 11", "Line 6 .* month 11, which has no training images"),
        ("dog,test", "dgo,test", "no training images: dgo"),
        ("path", "p\0a\0t\0h", "is not text"),
    ],
)
def test_a_fault_is_named_with_its_line(manifest, old, new, message):
    with pytest.raises(DrodError, match=message):
        manifest(PLAIN.replace(old, new))


@pytest.mark.parametrize(
    ("tasks", "order"),
    [
        (("spring", "autumn"), ("spring", "autumn")),
        (("2025 week 10", "2025 week 2"), ("2025 week 2", "2025 week 10")),
        (("2025-01", "2024-12"), ("2024-12", "2025-01")),
        (("2/12/24", "1/1/25"), ("2/12/24", "1/1/25")),
    ],
)
def test_tasks_keep_the_rows_order_unless_their_names_have_a_plain_one(manifest, tasks, order):
    assert manifest(PLAIN.replace("month 10", tasks[0]).replace("month 2", tasks[1])).tasks == order


def test_dates_that_a_spreadsheet_has_rewritten_are_said_to_be_unsorted(manifest):
    dataset = manifest(PLAIN.replace("month 10", "1/4/2025").replace("month 2", "31/3/2025"))
    assert any("order of their first rows: 1/4/2025, 31/3/2025" in note for note in dataset.notes)


def test_whole_numbers_have_one_spelling(manifest):
    numbered = PLAIN.replace("dog,train", "2.0,train").replace("dog", "２")
    assert manifest(numbered.replace("café", "007")).classes == ("2", "007")
    assert manifest(PLAIN.replace("dog", "2.0").replace("café", "2.5")).classes == ("2.0", "2.5")


def test_unused_columns_and_names_that_look_like_gaps_are_pointed_out(manifest):
    notes = manifest(PLAIN.replace("group", "lens").replace("dog", "NaN")).notes
    assert notes[:2] == (
        "These columns of list.csv are not used: lens.",
        "In list.csv, NaN counts as a label like any other, not as a gap.",
    )


def test_another_column_can_be_the_label(manifest):
    dataset = manifest(PLAIN.replace("label", "Animal"), label_column="animal")
    assert dataset.classes == ("café", "dog")


def test_a_test_split_that_we_make_keeps_groups_whole(manifest, tmp_path):
    write_images(tmp_path, [f"{number}.png" for number in range(60)])
    dataset = manifest("path,label,group\n" + "".join(f"{n}.png,{n % 2},burst {n // 4}\n" for n in range(60)))
    assert set(dataset.train.groups).isdisjoint(dataset.test.groups)
    assert set(np.unique(dataset.test.groups, return_counts=True)[1]) == {4}
