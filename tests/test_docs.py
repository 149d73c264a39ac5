import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from docs.rebuild import FIGURES, PAGES, TABLES, rebuilt
from drod.results.figures import render

ROOT = Path(__file__).parents[1]
ALL_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_agree_with_the_stored_results(page):
    text = page.read_text(encoding="utf-8")
    assert rebuilt(text) == text, "Run `make docs`."


def test_every_table_and_figure_is_shown_and_rebuilt():
    texts = {page: page.read_text(encoding="utf-8") for page in ALL_PAGES}
    marked = {page: re.findall(r"<!-- table: (\w+)", text) for page, text in texts.items()}
    assert {page for page, names in marked.items() if names} == set(PAGES)
    assert {name for names in marked.values() for name in names} == set(TABLES)
    shown = {
        page.parent / file for page, text in texts.items() for file in re.findall(r"\(([^()]+\.svg)\)", text)
    }
    assert shown == set(FIGURES) == set(ROOT.glob("docs/figures/*"))


def words_and_numbers(svg):
    """The rest of the file changes with Matplotlib's version."""
    return [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]


@pytest.mark.parametrize("path", FIGURES, ids=lambda path: path.name)
def test_figures_agree_with_the_stored_results(path):
    stored = words_and_numbers(path.read_bytes())
    assert stored
    assert stored == words_and_numbers(*render(FIGURES[path], "svg")), "Run `make docs`."


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
