"""Writes the table and the chart, with the hardware and versions that they were measured on."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path

import chart
import psutil
import table
from install import HOME, ROOT, SOURCES
from results import Result

BEGIN, END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"


def _setting() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    node = subprocess.check_output(["node", "--version"], text=True).strip("v\n")
    pins = dict(line.split("==") for line in (SOURCES / "constraints.txt").read_text().split())
    pins |= json.loads((SOURCES / "node/package.json").read_text())["dependencies"]
    peers = ["anthropic", "pydantic-ai-slim", "langgraph", "ai", "@anthropic-ai/sdk"]
    linux = platform.release().split("-")[0]
    return (
        f"Measured on {os.cpu_count()} cores of {cpu[1] if cpu else platform.machine()} with"
        f" {psutil.virtual_memory().total / 2**30:.0f} GB, Linux {linux},"
        f" Python {platform.python_version()} and Node {node}."
        f" Peers: {', '.join(f'`{name}` {pins[name]}' for name in peers)}."
    )


def _report(results: list[Result]) -> str:
    key = (
        "Each figure is the median of the rounds, with their range. Beside a CPU time, the result"
        " is that server's CPU over the CPU of the case's first server, in the same round."
    )
    image = "![Server CPU for the same work, as a multiple of Backstream's](performance.svg)"
    return "\n\n".join([image, _setting(), key, table.markdown(results)])


def write_report(results: list[Result]) -> None:
    (HOME / "performance.md").write_text(_report(results))
    (HOME / "performance.svg").write_text(chart.svg(results))


def publish(results: list[Result]) -> None:
    page = ROOT / "docs" / "performance.md"
    text = page.read_text() if page.exists() else "# Performance\n"
    if BEGIN not in text:
        text += f"\n{BEGIN}{END}\n"
    before, rest = text.split(BEGIN)
    _, after = rest.split(END)
    page.write_text(f"{before}{BEGIN}\n{_report(results)}{END}{after}")
    page.with_suffix(".svg").write_text(chart.svg(results))
