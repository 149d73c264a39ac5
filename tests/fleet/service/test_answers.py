"""Sure answers and suspects under `--watch`."""

import drod
from drod.fleet.service.tables import status_tables


def test_each_site_lists_its_own_suspects_and_the_status_has_the_sure_answers(frozen):
    wrong = frozen.drop("shed", ["ant"], 4, labels=["dog"])
    frozen.drop("shed", ["ant", "bee", "cat", "dog"], 15)
    status = frozen.settle()
    learnt = [file for file in wrong if file in frozen.trained_files("shed")]
    listed = (frozen.folders["shed"] / "suspects.csv").read_text().splitlines()[1 : 1 + len(learnt)]
    assert {line.rpartition(",")[0] for line in listed} == {f"{file},dog,ant" for file in learnt} != set()
    assert wrong[0].name not in (frozen.folders["hall"] / "suspects.html").read_text()
    assert not list(frozen.out.rglob("suspects.*"))

    figures = drod.read_results(frozen.version()).tiers[1].probabilities
    [table] = [one for one in status_tables(status) if "Sure" in one.headers]
    assert table.rows[1][3] == f"{100 * figures.sure().images / figures.images_from[0]:.1f}"

    drod.forget(frozen.folders["shed"], learnt[0])
    assert not (frozen.folders["shed"] / "suspects.html").exists()
