from docs.rebuild import FIGURES, PAGES, rebuilt
from drod.results.figures import render

for page in PAGES:
    page.write_text(rebuilt(page.read_text(encoding="utf-8")), encoding="utf-8")
for path, chart in FIGURES.items():
    path.write_bytes(*render(chart, "svg"))
