"""The files of a study's report: their formats, and what may be overwritten."""

import csv
import shutil
import subprocess
import sys

import pytest
from made_up import Page, results, store
from typer.testing import CliRunner

from drod._utils.errors import DrodError
from drod.cli import build_app
from drod.results.document import Block, Quantity, Table
from drod.results.formats import latex, markdown
from drod.results.formats.csv import to_csv
from drod.studies.manifest import ExpectedCell, Manifest
from drod.studies.report import report

HOSTILE = r"=1+1 <b>|$\oops{$ 50% a_b #&~^ [x](y)"


@pytest.fixture
def study(tmp_path):
    cells = []
    for seed in (0, 1):
        for arm, theta, score in ((HOSTILE, 0.5, 30 + seed), ("plain", 1, 20 + seed / 3)):
            run = results(score, {"seed": seed, "method.theta": theta, "plugins": ["never_imported"]})
            cells.append(ExpectedCell(folder=f"{theta}-{seed}", settings=run.config, arm=arm))
            store(tmp_path / cells[-1].folder, run)
    (tmp_path / "grid.sweep.json").write_text(Manifest(cells=cells).model_dump_json(), "utf-8")
    return tmp_path


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a report's time, and not every test looks at the figures."""
    for module in ("studies.report.output", "results.formats.html"):
        monkeypatch.setattr(f"drod.{module}.render", lambda chart, *formats: [b""] * len(formats))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_every_table_and_figure_is_written_in_every_format(study):
    page = report(study)
    assert page == study / "report" / "report.html"
    tables = [
        f"{name}.{kind}"
        for name in ("results", "leads", "progress", "tiers", "settings")
        for kind in ("csv", "tex")
    ]
    figures = [f"{name}.{kind}" for name in ("theta", "cost", "tasks") for kind in ("pdf", "png")]
    whole = ["report.html", "report.md", "report.tex", "runs.csv", ".drod-report.json"]
    assert set(contents(page.parent)) == {*tables, *figures, *whole}
    assert b"/Type3" not in (page.parent / "cost.pdf").read_bytes()
    assert HOSTILE in Page(page).texts

    first, second = read_csv(page.parent / "results.csv")
    assert (first["Method"], first["Class-IL mean"]) == (f"'{HOSTILE}", "30.5")
    assert float(second["Class-IL sd"]) == pytest.approx(1 / 18**0.5)
    raw = read_csv(page.parent / "runs.csv")
    assert [(row["seed"], row["tier"], row["class_il"]) for row in raw[2:4]] == [
        ("0", "2", "29.0"),
        ("1", "0", "32.0"),
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_compiles(study):
    folder = report(study).parent
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "report.tex"]
    compiled = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert compiled.returncode == 0, compiled.stdout[-2000:]


def test_the_command_prints_the_results_and_the_leads(study, undrawn):
    printed = CliRunner().invoke(build_app(), ["report", str(study), "--reference", "plain"]).stdout
    assert f"{HOSTILE}      2  30.5 ± 0.7" in printed
    assert "Lead of plain" in printed


def test_text_stays_text_in_each_format():
    assert latex.escape(r"[a_b] 5% \x{$} --θ") == r"{[}a\_b{]} 5\% \textbackslash{}x\{\$\} -{}-$\theta$"
    assert markdown.escape("a|b *c* <i> http://x\n") == r"a\|b \*c\* \<i\> http\://x\\n"
    table = Table("t", "", "", ["@h", "n"], [Block([[" -1+2", Quantity("−3.0", {"": -3.0})]], "=A1")])
    assert to_csv(table).decode("utf-8-sig") == "Condition,'@h,n\n'=A1,' -1+2,-3.0\n"


def test_a_table_too_long_for_a_page_may_break():
    def table(rows):
        return latex.table_to_latex(Table("t", "", "", ["a"], [Block([["x"]] * rows)]))

    assert r"\begin{longtable}" in table(41)
    assert r"\begin{tabular}" in table(40)


def test_a_new_report_replaces_the_last_and_leaves_the_users_files(study, undrawn):
    folder = report(study).parent
    (folder / "notes.txt").write_text("mine")
    (folder / "leads.tex").write_text("edited")
    report(study / "1-0", out=folder)
    assert len(read_csv(folder / "results.csv")) == 1
    assert {"notes.txt", "leads.tex"} <= set(contents(folder))
    assert not {"leads.csv", "theta.pdf"} & set(contents(folder))


def test_an_edited_file_is_not_overwritten(study, undrawn):
    folder = report(study).parent
    (folder / "results.tex").write_text("edited")
    before = contents(folder)
    with pytest.raises(DrodError, match=r"edited or are not from drod report: results\.tex\."):
        report(study)
    assert contents(folder) == before


def test_a_file_in_place_of_the_folder_is_an_error_in_words(study, undrawn):
    with pytest.raises(DrodError, match="Cannot write"):
        report(study / "1-0", out=study / "grid.sweep.json")


def test_another_process_writes_the_same_bytes_without_pytorch(study):
    script = "import sys, drod.studies.report as r; r.report(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, study], check=True)
    assert contents(study / "report") == contents(report(study, out=study / "again").parent)
