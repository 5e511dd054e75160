"""Whether turns with faults and closing tabs leave memory, tasks and descriptors flat.

    python benchmarks/leaks.py [TURNS]

The server, its clients and the stand-in share one process, so a leak in any of them shows.
"""

import asyncio
import logging
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from churn import churning
from support import MODEL

from backstream import Agent, Limits
from backstream.testing import FakeClaude

ROUNDS = 5
# Less than one object, or 2 KB, for each turn of the default run.
ALLOWED = {"turn objects": 0, "tasks": 0, "descriptors": 0, "objects": 2000, "resident MB": 8}


async def main(turns: int) -> bool:
    rows = []
    with FakeClaude() as claude, tempfile.TemporaryDirectory() as folder:
        os.environ.update(claude.env)
        limits = Limits(retry_base_s=0.001, max_connects_per_minute=10**6)
        async with churning(Agent(MODEL, limits=limits), claude, f"sqlite:///{folder}/db") as churn:
            for number in range(1, ROUNDS + 1):
                rows.append(await churn(turns // ROUNDS))
                print(f"After {number * turns // ROUNDS} turns: {rows[-1]}", flush=True)
    return all(rows[-1][name] - rows[0][name] <= most for name, most in ALLOWED.items())


if __name__ == "__main__":
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        del os.environ[name]
    logging.disable(logging.ERROR)  # The faults are meant.
    sys.exit(0 if asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 5000)) else "It leaks.")
