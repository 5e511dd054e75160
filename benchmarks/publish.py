"""Keeps each workload's latest result, and writes them all into the docs."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path

import chart
import msgspec
import psutil
import table
from install import ROOT, SOURCES
from results import Result
from workloads import WORKLOADS

KEPT = ROOT / "benchmarks" / "results.jsonl"
PAGE = ROOT / "docs" / "performance.md"
BEGIN, END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"
IMAGE = "![Server CPU for the same work, as a multiple of Backstream's](performance.svg)"


def setting() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    node = subprocess.check_output(["node", "--version"], text=True).strip("v\n")
    pins = dict(line.split("==") for line in (SOURCES / "constraints.txt").read_text().split())
    pins |= json.loads((SOURCES / "node/package.json").read_text())["dependencies"]
    peers = ["anthropic", "pydantic-ai-slim", "langgraph", "ai", "@anthropic-ai/sdk"]
    linux = platform.release().split("-")[0]
    return (
        f"{os.cpu_count()} cores of {cpu[1] if cpu else platform.machine()} with"
        f" {psutil.virtual_memory().total / 2**30:.0f} GB, Linux {linux},"
        f" Python {platform.python_version()} and Node {node}."
        f" Peers: {', '.join(f'`{name}` {pins[name]}' for name in peers)}."
    )


def _settings(results: list[Result]) -> list[str]:
    workloads: dict[str, list[str]] = {}
    for result in results:
        workloads.setdefault(result.setting, []).append(f"`{result.workload}`")
    if len(workloads) == 1:
        return [f"Measured on {results[0].setting}"]
    return [f"{', '.join(names)}: measured on {where}" for where, names in workloads.items()]


def publish(fresh: Result) -> None:
    decoder = msgspec.json.Decoder(Result)
    kept = decoder.decode_lines(KEPT.read_bytes()) if KEPT.exists() else []
    latest = {result.workload: result for result in [*kept, fresh]}
    results = [latest[name] for name in WORKLOADS if name in latest]
    KEPT.write_bytes(msgspec.json.Encoder().encode_lines(results))

    report = "\n\n".join([IMAGE, *_settings(results), table.markdown(results)])
    before, rest = PAGE.read_text().split(BEGIN)
    PAGE.write_text(f"{before}{BEGIN}\n{report}{END}{rest.partition(END)[2]}")
    PAGE.with_suffix(".svg").write_text(chart.svg(results))
