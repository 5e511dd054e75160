"""A bar chart of each server's CPU over ours, for the cases that have every peer."""

from html import escape

from processes import OURS, PYDANTIC_AI
from results import Figure, Result
from table import number

WIDTH, LABELS, BARS, ROW = 760, 190, 490, 20
STYLE = "text{font:13px system-ui,sans-serif;fill:#1f2328}.case{font-weight:600}"


def _panel(case: str, figures: list[Figure], top: int) -> list[str]:
    scale = BARS / max(max(figure.values) for figure in figures)
    shapes = [f'<text class="case" x="12" y="{top}">{escape(case)}</text>']
    for row, figure in enumerate(sorted(figures, key=lambda figure: figure.median), 1):
        y = top + row * ROW
        low, high = (LABELS + end(figure.values) * scale for end in (min, max))
        colour = "#c2410c" if figure.name.startswith(OURS.name) else "#94a3b8"
        shapes += [
            f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{escape(figure.name)}</text>',
            f'<rect x="{LABELS}" y="{y - 12}" width="{figure.median * scale:.1f}" height="15"'
            f' fill="{colour}"/>',
            f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="#1f2328"/>',
            f'<text x="{high + 6:.1f}" y="{y}">{number(figure.median)}x</text>',
        ]
    return shapes


def svg(results: list[Result]) -> str:
    costs = [figure for result in results for figure in result.figures if figure.cpu_ms]
    title = (
        "Server CPU for the same work, over Backstream's. Shorter is better; lines show the range."
    )
    shapes, top = [f'<text x="12" y="22">{title}</text>'], 54
    for case in (figure.case for figure in costs if figure.name == PYDANTIC_AI.name):
        figures = [figure for figure in costs if figure.case == case]
        shapes += _panel(case, figures, top)
        top += (len(figures) + 2) * ROW
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top - ROW}" role="img">\n'
        f"<title>{title}</title><style>{STYLE}</style>\n"
        '<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )
