"""Measure Backstream beside its peers. Needs Linux, Node and the `dev` extra."""

import argparse
import asyncio
import gc
import inspect
import resource
import sys
import tempfile
import time
import traceback
from pathlib import Path

import results
import table
import uvloop
from bench import Bench
from install import HOME, install_peers
from profiler import Profiler
from publish import publish, write_report
from workloads import WORKLOADS

ROUND_LIMIT_S = 120


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="*", choices=WORKLOADS, metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add("--rounds", type=int, default=5, choices=range(1, 26), metavar="N", help="default: 5")
    add("--profile", nargs="?", const="Backstream", metavar="SERVER", help="sample with py-spy")
    add("--docs", action="store_true", help="put all kept results in docs/performance.md")
    parser.epilog = "`--only --docs`, with no workload, publishes what is kept and runs nothing."
    return parser.parse_args()


class Progress:
    def __init__(self, total: int) -> None:
        self.total, self.done, self.began = total, 0, time.monotonic()

    def show(self, text: str) -> None:
        bar = ("#" * (20 * self.done // self.total)).ljust(20, ".")
        minutes, seconds = divmod(int(time.monotonic() - self.began), 60)
        line = f"[{bar}] {self.done}/{self.total} {minutes}:{seconds:02} {text}"
        print(line, end="\033[K\r" if sys.stderr.isatty() else "\n", file=sys.stderr)


async def run(
    name: str, rounds: int, progress: Progress, profiler: Profiler | None
) -> results.Result:
    workload = WORKLOADS[name]
    result = results.Result(name, " ".join(inspect.getdoc(workload).split()), rounds)
    progress.show(f"{name}: starting")
    # Not in the system's temporary folder, which may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        bench = Bench(result, Path(folder), lambda text: progress.show(f"{name}: {text}"), profiler)
        try:
            async with bench, asyncio.timeout(ROUND_LIMIT_S * (rounds + 1)):
                await workload(bench)
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            traceback.print_exception(error)
            for server in bench.servers:
                print(f"{server.kind.name}: {server.log.read_text()[-3000:]}", file=sys.stderr)
            result.figures, result.failure = [], repr(error)
    progress.done += 1
    return result


def main() -> int:
    arguments = parse_arguments()
    names = list(WORKLOADS) if arguments.only is None else arguments.only
    install_peers()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()  # A collection in this process would be measured as a server's delay.
    progress = Progress(len(names))
    fresh = []
    for name in names:
        profiler = Profiler(arguments.profile) if arguments.profile else None
        fresh.append(uvloop.run(run(name, arguments.rounds, progress, profiler)))
        gc.collect()
        if profiler:  # Sampling disturbs the figures, so they are not kept.
            print(profiler.summary(), end="\n\n")
        else:
            fresh[-1].save()
    if fresh:
        progress.show("finished")
        print("\n" + table.markdown(fresh))
    kept = results.load(list(WORKLOADS))
    write_report(kept)
    if arguments.docs:
        publish(kept)
    return any(result.failure for result in fresh)


sys.exit(main())
