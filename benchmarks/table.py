"""The results as Markdown."""

import statistics

from processes import OURS, RELAY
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


def _summary(results: list[Result]) -> list[str]:
    musts, missed, lost = 0, [], []
    for result in results:
        for figure in result.figures:
            place = f"`{result.workload}`, {figure.case}: {figure.name}"
            musts += bool(figure.must)
            if figure.must and not figure.meets(figure.must):
                missed.append(f"- **Missed:** {place}")
            is_peer = not figure.name.startswith((OURS.name, RELAY.name))
            if figure.cpu_ms and is_peer and figure.median < 1:
                lost.append(f"- **Uses less CPU than Backstream:** {place}")
    failed = [f"- **Failed:** `{r.workload}`: {r.failure}" for r in results if r.failure]
    return [f"Musts met: {musts - len(missed)} of {musts}.", "", *failed, *missed, *lost]


def markdown(results: list[Result]) -> str:
    lines = _summary(results)
    for result in results:
        lines += ["", f"### `{result.workload}`", "", result.about, ""]
        lines += [f"Failed: {result.failure}"] if result.failure else _table(result)
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"
