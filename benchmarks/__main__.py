"""Measure Backstream beside its peers. See docs/performance.md."""

import argparse
import asyncio
import gc
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import table
import uvloop
from bench import Bench
from install import HOME, install_peers
from profiler import Profiler
from publish import publish, setting
from results import Result
from workloads import WORKLOADS

ROUNDS = 5
ROUND_LIMIT_S = 60


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add("--rounds", type=int, default=ROUNDS, choices=range(1, 26), metavar="N", help="default: 5")
    add("--profile", nargs="?", const="Backstream", metavar="SERVER", help="sample with py-spy")
    parser.epilog = "With --profile or other --rounds, the results are printed, and not kept."
    return parser.parse_args()


class Progress:
    def __init__(self, total: int) -> None:
        self.total, self.done, self.began = total, 0, time.monotonic()

    def show(self, text: str) -> None:
        bar = ("#" * (20 * self.done // self.total)).ljust(20, ".")
        minutes, seconds = divmod(int(time.monotonic() - self.began), 60)
        line = f"[{bar}] {self.done}/{self.total} {minutes}:{seconds:02} {text}"
        print(line, end="\033[K\r" if sys.stderr.isatty() else "\n", file=sys.stderr)


async def run(name: str, rounds: int, progress: Progress, profiler: Profiler | None) -> Result:
    workload = WORKLOADS[name]
    result = Result(name, " ".join(str(workload.__doc__).split()), setting(), rounds)
    progress.show(f"{name}: starting")
    # Not in the system's temporary folder, which may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        bench = Bench(result, Path(folder), lambda text: progress.show(f"{name}: {text}"), profiler)
        try:
            async with bench, asyncio.timeout(ROUND_LIMIT_S * (rounds + 1)):
                await workload(bench)
        except Exception as error:
            traceback.print_exception(error)
            for server in bench.servers:
                print(f"{server.kind.name}: {server.log.read_text()[-3000:]}", file=sys.stderr)
            result.figures, result.failure = [], repr(error)
    progress.done += 1
    return result


def main() -> int:
    arguments = parse_arguments()
    names = arguments.only or list(WORKLOADS)
    install_peers()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no server is left behind.
    gc.disable()  # A collection in this process would be measured as a server's delay.
    progress = Progress(len(names))
    fresh = []
    for name in names:
        profiler = Profiler(arguments.profile) if arguments.profile else None
        fresh.append(uvloop.run(run(name, arguments.rounds, progress, profiler)))
        if profiler:
            print(profiler.summary(), end="\n\n")
        elif arguments.rounds == ROUNDS:
            publish(fresh[-1])
    progress.show("finished")
    print("\n" + table.markdown(fresh))
    return any(result.failure for result in fresh)


sys.exit(main())
