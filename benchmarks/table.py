"""The results as Markdown."""

import statistics

from results import Bound, Figure, Result


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def _unit(unit: str) -> str:
    return unit if unit in ("x", "") else f" {unit}"


def _spread(values: list[float], unit: str) -> str:
    median = number(statistics.median(values)) + _unit(unit)
    if min(values) == max(values):
        return median
    return f"{median} ({number(min(values))} to {number(max(values))})"


def _verdict(figure: Figure, bound: Bound | None, miss: str) -> str:
    if bound is None:
        return ""
    return f"{bound[0]} {bound[1]:,g}{_unit(figure.unit)}: {'met' if figure.meets(bound) else miss}"


def _table(result: Result) -> list[str]:
    rows = [["Case", "Of", "CPU per turn", "Result", "Must", "Goal"]]
    cases = list(dict.fromkeys(figure.case for figure in result.figures))
    for case in cases:
        figures = [figure for figure in result.figures if figure.case == case]
        for figure in sorted(figures, key=lambda figure: not figure.cpu_ms):
            rows.append(
                [
                    case if figure is figures[0] else "",
                    figure.name,
                    _spread(figure.cpu_ms, "ms") if figure.cpu_ms else "",
                    _spread(figure.values, figure.unit),
                    _verdict(figure, figure.must, "**MISSED**"),
                    _verdict(figure, figure.goal, "missed"),
                ]
            )
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    columns = [(column[0], "---", *column[1:]) for column in columns]
    return [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]


def markdown(results: list[Result]) -> str:
    musts = [figure for result in results for figure in result.figures if figure.must]
    missed = [figure for figure in musts if not figure.meets(figure.must)]
    lines = [f"{len(musts) - len(missed)} of {len(musts)} Musts are met.", ""]
    lines += [
        f"- **Missed:** {figure.case}, {figure.name}: {number(figure.median)}{_unit(figure.unit)}."
        for figure in missed
    ]
    lines += [f"- **Failed:** `{r.workload}`: {r.failure}" for r in results if r.failure]
    for result in results:
        about = f"{result.about} Rounds: {result.rounds}."
        lines += ["", f"### `{result.workload}`", "", about, "", *_table(result)]
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"
