"""Tables of labels, as labelling tools and spreadsheets write them."""

import json

import openpyxl
import pytest
from data.samples import load, write_images

from drod._utils.errors import DrodError

ANIMALS = ("cat", "dog", "fox")
ROWS = [(f"{number:03}", ANIMALS[number % 3]) for number in range(1, 25)]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    root = tmp_path_factory.mktemp("clean")
    write_images(root, [f"{label}/{name}.png" for name, label in ROWS])
    return load(root).fingerprint


@pytest.fixture
def read(tmp_path):
    write_images(tmp_path, [f"my photos/{name}.png" for name, _ in ROWS])

    def read(name, text, encoding="utf-8", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return load(tmp_path / name, **options)

    return read


def lines(header, row):
    cells = (
        {"name": name, "n": int(name), "label": label, "k": ANIMALS.index(label)} for name, label in ROWS
    )
    return header + "".join((row(**own) if callable(row) else row.format(**own)) + "\n" for own in cells)


def one_hot(name, k, **_):
    return f"{name}.png, " + ", ".join(str(int(k == place)) for place in range(4))


def label_studio(name, label):
    result = [{"type": "choices", "value": {"choices": [label]}}]
    guess = [{"result": [{"value": {"choices": ["emu"]}}]}]
    image = f"/data/upload/3/0a1b2c3d-{name}.png"
    return {
        "id": 25 - int(name),
        "annotations": [{"result": result, "task": int(name), "ground_truth": name < "010"}],
        "predictions": guess,
        "data": {"image": image},
    }


COCO = {
    "images": [{"id": name, "file_name": f"{name}.png"} for name, _ in ROWS],
    "annotations": [{"image_id": name, "category_id": ANIMALS.index(label)} for name, label in ROWS],
    "categories": [{"id": number, "name": name} for number, name in enumerate(ANIMALS)],
}
FORMATS = {
    "ids.csv": lines("id,breed\n", "{name},{label}"),
    "no zeros.csv": lines("image_id,label\n", "{n},{label}"),
    "floats.csv": lines("image_id,label\n", "{n}.0,{label}"),
    "other suffix.csv": lines("file,label\n", "{name}.JPG,{label}"),
    "no header.csv": lines("", "{name}.png,{label}"),
    "label first.csv": lines("Pets\n\n", "{label};{name}.png"),
    "german.csv": lines("Bild;Tier\n", "{name}.png;{label}"),
    "index.csv": lines(",id,class_id,species\n", lambda name, n, label, k: f"{25 - n},{name},{k},{label}"),
    "windows.csv": lines("path,label\n", "C:\\Users\\Ann\\my photos\\{name}.png,{label}"),
    "urls.csv": lines("url,label\n", "https://example.org/my%20photos/{name}.png?size=2,{label}"),
    "label studio.csv": lines(
        "annotation_id,annotator,choice,id,image,lead_time\n",
        "{n},1,{label},{n},/data/local-files/?d=my%20photos/{name}.png,2.5",
    ),
    "decimal commas.csv": lines("nr;Tier;Foto;Dauer\n", "{n};{label};/data/{name}.png;2,5").replace(
        "nr;", "id;"
    ),
    "_classes.csv": lines("filename, cat, dog, fox, Unlabeled\n", one_hot),
    "list.txt": lines("", "my photos/{name}.png {label}"),
    "metadata.jsonl": lines(
        "", lambda name, label, **_: json.dumps({"file_name": f"{name}.png", "label": label})
    ),
    "label studio.json": json.dumps([label_studio(*row) for row in ROWS]),
    "mapping.json": json.dumps({f"{name}.png": label for name, label in ROWS}),
    "lists.json": json.dumps({own: [name for name, label in ROWS if label == own] for own in ANIMALS}),
    "scored.csv": lines(
        "file,true_label,predicted_label\n", lambda name, label, n, **_: f"{name},{label},{n % 2}"
    ),
    "coco.json": json.dumps(COCO),
    "cvat.xml": lines(
        "<annotations>", '<image name="{name}.png" subset="default"><tag label="{label}"/></image>'
    )
    + "</annotations>",
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_the_same_dataset(read, clean, tmp_path, name):
    assert read(name, FORMATS[name]).fingerprint == clean
    assert load(tmp_path).fingerprint == clean
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(name, FORMATS[name].replace("\n", "\r\n"), encoding).fingerprint == clean


def test_a_workbook_with_a_cover_sheet_a_title_and_numbers_for_ids(read, clean, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in [
        ["Pets, May"],
        [],
        [None, "Photo", "Label"],
        *([None, int(name), label] for name, label in ROWS),
    ]:
        sheet.append(row)
    book.save(tmp_path / "labels.xlsx")
    (tmp_path / "~$labels.xlsx").write_text("Excel's lock")
    dataset = load(tmp_path)
    assert (dataset.fingerprint, dataset.warnings) == (clean, ())


def test_prose_beside_the_table_is_passed_over(read, clean, tmp_path):
    (tmp_path / "notes.txt").write_text("Image labels\n1 is blurred\nso, ask Ann\nor Bo\n")
    read("a.csv", FORMATS["ids.csv"])
    dataset = load(tmp_path)
    assert (dataset.fingerprint, dataset.warnings) == (clean, ())


def test_a_broken_table_is_not_replaced_by_its_one_folder(read, tmp_path):
    (tmp_path / "labels.csv").touch()
    with pytest.raises(DrodError, match=r"labels\.csv is empty"):
        load(tmp_path)


def test_labels_that_are_nearly_the_same_get_a_warning(read):
    assert "DOG., dog" in read("a.csv", FORMATS["ids.csv"].replace("001,dog", "001,DOG.")).warnings[0]


def test_the_numbers_of_a_list_take_the_names_beside_it(read, clean, tmp_path):
    assert read("train.txt", lines("", "{name}.png {k}")).classes == ("0", "1", "2")
    (tmp_path / "synsets.txt").write_text("cat\ndog\nfox\n")
    assert load(tmp_path / "train.txt").fingerprint == load(tmp_path).fingerprint == clean


def test_labels_with_and_without_leading_zeros_are_one_class(read):
    text = lines("file,label\n", lambda name, n, k, **_: f"{name},{k:0{1 + (n > 20)}}")
    assert read("a.csv", text).classes == ("0", "1", "2")


def test_ambiguous_labels_name_the_candidates_and_the_setting(read, clean):
    text = lines("image,animal,weather\n", lambda name, n, label, **_: f"{name},{label},{'ab'[n % 2]}")
    with pytest.raises(DrodError, match=r"data\.label_column to one of: animal, weather"):
        read("a.csv", text)
    assert read("a.csv", text, label_column="animal").fingerprint == clean
    assert read("a.csv", text.partition("\n")[2], label_column="2").fingerprint == clean


def test_ambiguous_images_name_the_candidates_and_the_setting(read, clean):
    text = lines("left,right,label\n", lambda name, n, label, **_: f"{name}.png,{25 - n}.png,{label}")
    with pytest.raises(DrodError, match=r"data\.path_column to one of: left, right"):
        read("a.csv", text)
    assert read("a.csv", text, path_column="left").fingerprint == clean


def test_an_id_that_fits_two_files_is_refused(read, tmp_path):
    write_images(tmp_path, ["more/001.png"], seed=1)
    with pytest.raises(DrodError, match=r"Line 2 .* could be .*more/001.png"):
        read("a.csv", FORMATS["ids.csv"])


def test_a_missing_file_is_not_replaced_by_its_namesake(read, tmp_path):
    write_images(tmp_path, ["more/099.png"], seed=1)
    dataset = read("a.csv", lines("path,label\n", "my photos/{name}.png,{label}") + "more/001.png,emu\n")
    assert dataset.classes == ANIMALS
    assert "do not exist: more/001.png (line 26)" in dataset.warnings[0]


@pytest.mark.parametrize("cell", ["cat dog", "cat|dog", '"cat, dog"', "\"['cat', 'dog']\""])
def test_several_labels_in_a_cell_are_refused_unless_the_column_is_chosen(read, cell):
    text = FORMATS["ids.csv"].replace("003,cat", f"003,{cell}")
    with pytest.raises(DrodError, match=r"multi-label: 1 rows .* cat and dog in line 4"):
        read("a.csv", text)
    assert len(read("a.csv", text, label_column="breed").classes) == 4


def test_several_ticks_in_a_row_are_refused(read):
    with pytest.raises(DrodError, match="multi-label"):
        read("a.csv", FORMATS["_classes.csv"].replace("003.png, 1, 0", "003.png, 1, 1"))


def test_class_names_of_several_words_are_one_label(read):
    assert read("a.csv", FORMATS["ids.csv"].replace("fox", "hot dog")).classes == ("cat", "dog", "hot dog")


def test_a_few_rows_without_a_label_are_left_out_unless_that_is_forbidden(read):
    text = FORMATS["ids.csv"].replace("003,cat", "003,")
    assert "Line 4 " in read("a.csv", text).warnings[0]
    with pytest.raises(DrodError, match=r"(?s)has no label.*data\.max_skipped"):
        read("a.csv", text, max_skipped=0)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", FORMATS["metadata.jsonl"].replace('"003.png"', "003"), "Line 3 .* not valid JSON"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a/>', "declares entities"),
        ("a.json", "[" * 10**5, "not a valid table"),
        ("a.xlsx", "path,label", "Save it as CSV"),
        ("a.ods", "PK", r"Save the sheet as \.xlsx"),
    ],
    ids=lambda value: value[:7],
)
def test_a_broken_table_is_named(read, name, text, message):
    with pytest.raises(DrodError, match=message):
        read(name, text)
