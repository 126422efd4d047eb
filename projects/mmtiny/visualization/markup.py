"""Markdown and LaTeX tables, with special characters escaped."""

import re
from collections.abc import Sequence

from mmtiny.utils.logging import replace_unprintable

MARKDOWN_SPECIAL_PATTERN = re.compile(
    r"[\\`*<>|&#~$!@]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore inside a word does not start emphasis.
    r"|\](?=[(\[:])"  # Links and references.
    r"|:(?=//)|(?<=www)\."  # Autolinks.
)
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\N{MINUS SIGN}": "$-$",
    }
)


def escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", replace_unprintable(text).strip())


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first of `rows` is the header. All columns but the first are right-aligned."""
    header, *body = ([escape_markdown(cell) for cell in row] for row in rows)
    delimiter_row = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, delimiter_row, *body))


def escape_latex(text: str) -> str:
    return replace_unprintable(text).translate(LATEX_ESCAPES)


def format_latex_table(rows: Sequence[Sequence[str]], caption: str) -> str:
    """Return a table* environment that needs no package. The first of `rows` is the header."""
    header, *body = map(_format_latex_row, rows)
    alignments = "l" + "r" * (len(rows[0]) - 1)
    lines = [
        r"\begin{table*}",
        r"\centering\scriptsize",
        rf"\caption{{{escape_latex(caption)}}}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\hline",
        header,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines)


def _format_latex_row(row: Sequence[str]) -> str:
    first_cell, *other_cells = map(escape_latex, row)
    # Without the braces, a leading [ or * would be parsed as an argument of the previous row's \\.
    return " & ".join([f"{{{first_cell}}}", *other_cells]) + r" \\"
