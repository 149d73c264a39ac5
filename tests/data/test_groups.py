"""Images of one patient, video or day stay on one side of the hold-out."""

import pyarrow
import pyarrow.parquet
import pytest
from data.samples import data_settings, load, noise, png, write_images
from data.test_layouts import said, table

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data.load import load_and_check

# Each row is an image's number, its patient and its class.
ROWS = [(n, n // 4, ("benign", "tumour")[n // 4 % 2]) for n in range(48)]


def write(root, pattern):
    names = [pattern.format(n=n, p=patient, label=label) for n, patient, label in ROWS]
    write_images(root, names)
    return names


def divided_patients(source, **options):
    loaded = load_and_check(data_settings(source, **options), Display())
    patient_of = {pixels.tobytes(): patient for pixels, (_, patient, _) in zip(noise(48), ROWS, strict=True)}
    train, test = (
        {patient_of[image.tobytes()] for image in split.images}
        for split in (loaded.dataset.train, loaded.dataset.test)
    )
    assert loaded.dataset.classes == ("benign", "tumour")
    return len(train & test)


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}/P{p:03}/{n}.png",
        "{label}/images/{p}/left/{n}.png",
        "{label}/2024/2024-05-1{p}/{n}.png",
        "{label}/patient{p}_{n}.png",
        "{label}/session{n}_subject{p}.png",
        "{label}/2024-05-1{p} ward/{n}.png",
    ],
)
def test_folders_and_names_keep_a_patient_together(tmp_path, pattern):
    write(tmp_path, pattern)
    assert divided_patients(tmp_path) == 0
    assert "held out whole" in said(load(tmp_path))
    assert divided_patients(tmp_path, group_column="none") == divided_patients(tmp_path, reader=1) > 0


def test_patients_above_the_classes_are_no_clients(tmp_path):
    write_images(tmp_path, [f"patient {n // 8}/{'ab'[n % 2]}/{n}.png" for n in range(48)])
    dataset = load(tmp_path)
    assert (dataset.clients, len(dataset.test.labels) % 8) == ((), 0)


def test_two_inner_folders_are_too_few_to_hold_one_out(tmp_path):
    write_images(tmp_path, [f"{label}/{2023 + n % 2}/{n}.png" for n, _, label in ROWS])
    dataset = load(tmp_path)
    assert dataset.fingerprint == load(tmp_path, reader=1).fingerprint
    assert "too few to hold one out whole: benign, tumour" in said(dataset)


@pytest.mark.parametrize("title", ["patient_id", "Patient ID", "subject", "treeId"])
@pytest.mark.parametrize("pattern", ["{n}.png", "{label}/{n}.png"])
def test_a_recurring_id_in_a_table_is_the_group(tmp_path, title, pattern):
    rows = [
        (name, patient, label)
        for name, (_, patient, label) in zip(write(tmp_path, pattern), ROWS, strict=True)
    ]
    table(tmp_path / "metadata.csv", f"file,{title},label", rows)
    assert divided_patients(tmp_path) == divided_patients(tmp_path / "metadata.csv") == 0
    if "label" in pattern:
        table(tmp_path / "metadata.csv", f"file,{title}", [row[:2] for row in rows])
        assert divided_patients(tmp_path) == 0


def test_any_column_can_be_named_but_other_ids_are_not_taken(tmp_path):
    write(tmp_path, "{n}.png")
    rows = [(f"{n}.png", label, patient, n, n % 6, patient % 2) for n, patient, label in ROWS]
    table(tmp_path / "a.csv", "file,label,who,scan_id,annotator_id,kind_id", rows)
    assert load(tmp_path).fingerprint == load(tmp_path, reader=1).fingerprint
    assert divided_patients(tmp_path, group_column="who") == 0
    with pytest.raises(DrodError, match=r"data\.group_column is whom"):
        load(tmp_path, group_column="whom")


def test_a_patient_comes_before_the_number_of_a_visit(tmp_path):
    write(tmp_path, "{n}.png")
    rows = [(f"{n}.png", label, patient, 1 + n % 3) for n, patient, label in ROWS]
    table(tmp_path / "a.csv", "file,label,patient_id,visit", rows)
    assert divided_patients(tmp_path) == 0


def test_neither_a_flag_nor_an_id_that_most_images_share_is_a_group(tmp_path):
    write(tmp_path, "{n}.png")
    rows = [(f"{n}.png", label, n % 2, min(n, 8)) for n, _, label in ROWS]
    table(tmp_path / "a.csv", "file,label,person,user_id", rows)
    assert load(tmp_path).fingerprint == load(tmp_path, reader=1).fingerprint


@pytest.mark.parametrize("inner", ["0{}.05.2024", "{} May 2024", "2024-05-0{}_10-30", "DCIM/10{}CANON"])
def test_days_and_cameras_folders_that_recur_in_every_class_are_groups(tmp_path, inner):
    write_images(tmp_path, [f"{label}/{inner.format(1 + n % 4)}/{n}.png" for n, _, label in ROWS])
    dataset = load(tmp_path)
    assert (dataset.classes, dataset.clients, len(dataset.test.labels) % 12) == (("benign", "tumour"), (), 0)


@pytest.mark.parametrize("first", [1, 3, 5])
def test_of_three_days_only_one_is_held_out(tmp_path, first):
    write_images(tmp_path, [f"{label}/2024-06-0{first + n % 3}/{n}.png" for n, _, label in ROWS])
    assert len(load(tmp_path).test.labels) == 16


def test_an_id_is_one_however_it_was_saved(tmp_path):
    write(tmp_path, "{n}.png")
    rows = [
        (f"{n}.png", label, [patient, f"{patient}.0", f"0{patient}"][n % 3]) for n, patient, label in ROWS
    ]
    table(tmp_path / "a.csv", "file,label,patient", rows)
    assert divided_patients(tmp_path) == 0


def test_sites_can_be_held_out_whole(tmp_path):
    write(tmp_path, "site {p}/{label}/{n}.png")
    assert divided_patients(tmp_path) > divided_patients(tmp_path, group_column="client") == 0


def test_a_parquet_files_ids_count_too(tmp_path):
    _, patients, labels = zip(*ROWS, strict=True)
    columns = {"image": list(map(png, noise(48))), "label": labels, "patient_id": patients}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert divided_patients(tmp_path / "a.parquet") == 0


def test_patients_on_both_sides_of_the_sources_own_split_get_a_warning(tmp_path):
    write(tmp_path, "{n}.png")
    rows = [(f"{n}.png", label, patient, "test" if n > 37 else "train") for n, patient, label in ROWS]
    table(tmp_path / "a.csv", "file,label,patient,split", rows)
    dataset = load(tmp_path)
    assert dataset.fingerprint == load(tmp_path, reader=1).fingerprint
    assert (
        "column patient, 2 of the 10 test images are of a group that training has too: 9"
        in dataset.warnings[0]
    )
