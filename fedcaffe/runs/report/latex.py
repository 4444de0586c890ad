"""A table of text as LaTeX."""

from __future__ import annotations

import textwrap

# pdfLaTeX stops at these characters, which are common in the names that users give their methods.
_IN_MATH = """
α alpha  β beta  γ gamma  δ delta  ε varepsilon  ϵ epsilon  ζ zeta  η eta  θ theta  ι iota  κ kappa
λ lambda  μ mu  ν nu  ξ xi  π pi  ρ rho  σ sigma  τ tau  υ upsilon  φ varphi  ϕ phi  χ chi  ψ psi
ω omega  Γ Gamma  Δ Delta  Θ Theta  Λ Lambda  Ξ Xi  Π Pi  Σ Sigma  Φ Phi  Ψ Psi  Ω Omega
± pm  ≥ geq  ≤ leq  ≈ approx  ≠ neq  ∞ infty  ℓ ell  ∇ nabla  † dagger
""".split()
_LATEX = {
    **{character: f"$\\{name}$" for character, name in zip(_IN_MATH[::2], _IN_MATH[1::2])},
    **{chr(ord("₀") + digit): f"$_{digit}$" for digit in range(10)},
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",  # At the start of a row it would be read as an argument of the \\ before it.
    "–": "--",
    "−": "$-$",
    "|": r"\textbar{}",
    "*": "{*}",
}
_ESCAPES = str.maketrans(_LATEX)
_COLUMN_CHARACTERS, _PAGE_CHARACTERS, _HEADER_CHARACTERS = 55, 110, 8


def latex(table: list[list[str]], axes: int) -> str:
    """The first row is the header, and the first `axes` columns are labels."""
    return _tabular([[cell.translate(_ESCAPES) for cell in row] for row in table], axes)


def captioned(table: list[list[str]], axes: int, caption: str, number: int) -> str:
    """The table as a float, which is as wide as the page if it must be. It needs no package."""
    header, *rows = table
    stacked = [textwrap.wrap(cell, _HEADER_CHARACTERS, break_long_words=False) for cell in header]
    columns = ([*lines, *cells] for lines, *cells in zip(stacked, *rows))
    width = sum(max(map(len, column), default=0) + 2 for column in columns)
    kind = "table*" if width > _COLUMN_CHARACTERS else "table"
    size = "scriptsize" if width > _PAGE_CHARACTERS else "footnotesize"
    escaped = [[cell.translate(_ESCAPES) for cell in row] for row in rows]
    heads = [_stack(lines, "l" if index < axes else "r") for index, lines in enumerate(stacked)]
    lines = [
        f"\\begin{{{kind}}}[tp]",
        f"\\caption{{{caption.translate(_ESCAPES)}}}",
        f"\\label{{tab:fedcaffe-{number}}}",
        f"\\smallskip\\centering\\{size}\\setlength{{\\tabcolsep}}{{2pt}}",
        _tabular([heads, *escaped], axes) + f"\\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def _stack(lines: list[str], side: str) -> str:
    escaped = r"\\".join(line.translate(_ESCAPES) for line in lines)
    return f"\\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{escaped}\\end{{tabular}}"


def _tabular(escaped: list[list[str]], axes: int) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in escaped)
    start = f"\\begin{{tabular}}{{{'l' * axes}{'r' * (len(escaped[0]) - axes)}}}"
    lines = [start, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
