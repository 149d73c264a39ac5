"""Tables as LaTeX for `\\input`, and a document that shows them all with the figures."""

import re

from drod.results.document import REPORT_FORMAT, Chart, Document, Entry, Table, text_of
from drod.results.labels import one_line

_MOST_ROWS_ON_A_PAGE = 40
_LONGEST_UNWRAPPED = 55
_HEADER = f"% drod report, format {REPORT_FORMAT}. Needs the packages booktabs, graphicx and longtable."
_GREEK = {"α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "epsilon", "η": "eta", "θ": "theta"}
_GREEK |= {"λ": "lambda", "μ": "mu", "ρ": "rho", "σ": "sigma", "τ": "tau"}
_SYMBOLS = {"±": "pm", "×": "times", "↑": "uparrow", "↓": "downarrow", "·": "cdot", **_GREEK}
_ESCAPES = str.maketrans(
    {
        **{char: f"\\{char}" for char in "&%$#_{}"},
        **{char: f"{{{char}}}" for char in "[]*"},  # after a row's end they would be its arguments
        **{char: f"$\\{name}$" for char, name in _SYMBOLS.items()},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "−": "$-$",
        "–": "--",
        "…": r"\dots{}",
        "†": r"$^\dagger$",
    }
)


def escape(text: str) -> str:
    pieces = re.split(r"(?<=-)(?=-)", one_line(text))  # two hyphens would join into a dash
    return "{}".join(piece.translate(_ESCAPES) for piece in pieces)


def to_latex(document: Document) -> str:
    lines = [
        _HEADER,
        r"\documentclass{article}",
        r"\usepackage[margin=1in]{geometry}",
        r"\usepackage{booktabs,graphicx,longtable}",
        r"\setlength{\belowcaptionskip}{6pt}",
        r"\begin{document}",
        rf"\section*{{{escape(document.title)}}}",
        escape(document.summary),
        *(rf"\par\noindent\textbf{{Warning.}} {escape(text)}" for text in document.warnings),
    ]
    for count, part in enumerate(document.parts, 1):
        if isinstance(part, Table):
            lines += [r"\clearpage"] * _is_long(part) + [rf"\input{{{part.name}}}"]
        elif isinstance(part, Chart):
            picture = rf"\includegraphics{{{part.name}.pdf}}"
            lines += [r"\begin{figure}[htbp]", r"\centering", picture, _caption(part, "fig"), r"\end{figure}"]
        if count % 16 == 0:  # LaTeX can hold only so many floats back
            lines.append(r"\clearpage")
    return "\n".join([*lines, r"\end{document}", ""])


def table_to_latex(table: Table) -> str:
    width = len(table.headers)
    head = [r"\toprule", _row([escape(header) for header in table.headers])]
    body = []
    for block in table.blocks:
        body.append(r"\midrule")
        if block.heading:
            span = r"p{0.9\linewidth}" if len(block.heading) > 1.5 * _LONGEST_UNWRAPPED else "l"
            body.append(_row([rf"\multicolumn{{{width}}}{{{span}}}{{\emph{{{escape(block.heading)}}}}}"]))
        body += [_row([_entry(entry) for entry in row]) for row in block.rows]
    body.append(r"\bottomrule")
    columns = "".join(_column(table, index) for index in range(width))
    caption = _caption(table, "tab")
    if _is_long(table):
        opening = [rf"{{\footnotesize\begin{{longtable}}{{{columns}}}", _row([caption])]
        lines = [*opening, *head, r"\endfirsthead", *head, r"\midrule\endhead", *body, r"\end{longtable}}"]
    else:
        shrunk_if_wide = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        opening = [r"\begin{table}[htbp]", r"\centering\small", caption, shrunk_if_wide]
        lines = [
            *opening,
            rf"\begin{{tabular}}{{{columns}}}",
            *head,
            *body,
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join([_HEADER, *lines, ""])


def _is_long(table: Table) -> bool:
    return sum(len(block.rows) + bool(block.heading) for block in table.blocks) > _MOST_ROWS_ON_A_PAGE


def _column(table: Table, index: int) -> str:
    if index >= table.text_columns:
        return "r"
    longest = max(len(text_of(row[index])) for block in table.blocks for row in block.rows)
    return r"p{0.4\linewidth}" if longest > _LONGEST_UNWRAPPED else "l"


def _caption(part: Table | Chart, kind: str) -> str:
    return rf"\caption{{{escape(part.title)}. {escape(part.caption)}}}\label{{{kind}:{part.name}}}"


def _entry(entry: Entry) -> str:
    text = escape(text_of(entry))
    return text if isinstance(entry, str) or not entry.best else rf"\textbf{{\boldmath {text}}}"


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
