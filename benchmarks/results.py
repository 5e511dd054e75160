"""Figures and their targets, kept in one file for each workload."""

import operator
import statistics
from typing import Literal

import msgspec
from install import HOME

FOLDER = HOME / "results"
_HOLDS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}

Bound = tuple[Literal["≥", "≤", "<"], float]


class Figure(msgspec.Struct):
    case: str
    name: str
    unit: str
    must: Bound | None = None
    goal: Bound | None = None
    values: list[float] = []
    cpu_ms: list[float] = []  # Where the values are a server's CPU over ours: its own, per turn.

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def meets(self, bound: Bound) -> bool:
        return _HOLDS[bound[0]](self.median, bound[1])


class Result(msgspec.Struct):
    workload: str
    about: str
    rounds: int
    figures: list[Figure] = []
    failure: str | None = None

    def save(self) -> None:
        FOLDER.mkdir(parents=True, exist_ok=True)
        (FOLDER / f"{self.workload}.json").write_bytes(msgspec.json.encode(self))


def load(workloads: list[str]) -> list[Result]:
    paths = (FOLDER / f"{name}.json" for name in workloads)
    return [msgspec.json.decode(path.read_bytes(), type=Result) for path in paths if path.exists()]
