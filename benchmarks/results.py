"""Figures and their targets."""

import operator
import statistics

import msgspec

_HOLDS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le, "<": operator.lt}

Bound = tuple[str, float]  # As in ("≥", 2).


class Figure(msgspec.Struct, omit_defaults=True):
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
        return bool(_HOLDS[bound[0]](self.median, bound[1]))


class Result(msgspec.Struct, omit_defaults=True):
    workload: str
    about: str
    setting: str  # The hardware and the versions.
    rounds: int
    figures: list[Figure] = []
    failure: str | None = None
