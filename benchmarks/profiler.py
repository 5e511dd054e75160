"""Samples one server with py-spy, and sums the samples by line and by function."""

import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

from install import HOME

STACKS = HOME / "profile.txt"


class Profiler:
    def __init__(self, server: str) -> None:
        self.server = server
        self.spy: subprocess.Popen[bytes] | None = None

    def record(self, pid: int) -> None:
        self.stop()
        STACKS.unlink(missing_ok=True)
        spy = Path(sys.executable).with_name("py-spy")
        options = ["--rate", "250", "--nonblocking", "--format", "raw", "--output", str(STACKS)]
        self.spy = subprocess.Popen(
            [spy, "record", "--pid", str(pid), *options], stdout=subprocess.DEVNULL
        )

    def stop(self) -> None:
        if self.spy:
            self.spy.send_signal(signal.SIGINT)
            self.spy.wait()

    def summary(self, top: int = 30) -> str:
        if not self.spy or not STACKS.exists():
            return f"No samples of {self.server} were taken."
        lines: Counter[str] = Counter()
        functions: Counter[str] = Counter()
        for row in STACKS.read_text().splitlines():
            stack, count = row.rsplit(" ", 1)
            lines[stack.rpartition(";")[2] or "(no Python frame)"] += int(count)
            for function in set(re.sub(r":\d+\)", ")", stack).split(";")) - {""}:
                functions[function] += int(count)
        text = [f"{lines.total()} samples of {self.server}; the stacks are in {STACKS}"]
        for title, counts in (("Lines", lines), ("Functions, with what they call", functions)):
            text += ["", title]
            text += [f"{n / lines.total():6.1%}  {name}" for name, n in counts.most_common(top)]
        return "\n".join(text)
