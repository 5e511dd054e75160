"""Installs the pinned peers apart from the project's own environment."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "benchmarks" / "servers"
HOME = ROOT / ".tools" / "benchmarks"
PYTHON = HOME / "venv" / "bin" / "python"
NODE = HOME / "node"
PINS = [
    SOURCES / name for name in ("requirements.txt", "constraints.txt", "node/package-lock.json")
]


def install_peers() -> None:
    # Node looks for packages beside the script, so the scripts go to the packages.
    shutil.copytree(SOURCES / "node", NODE, dirs_exist_ok=True)
    pins = sys.version + "".join(path.read_text() for path in PINS)
    stamp = HOME / "installed"
    if stamp.exists() and stamp.read_text() == pins:
        return
    print("Installing the peers. This happens once.", file=sys.stderr)
    commands: list[list[str | Path]] = [
        [sys.executable, "-m", "venv", "--clear", HOME / "venv"],
        [PYTHON, "-m", "pip", "install", "--quiet", "-r", PINS[0], "-c", PINS[1]],
        ["npm", "ci", "--silent", "--ignore-scripts", "--no-audit", "--no-fund"],
    ]
    for command in commands:
        subprocess.run(command, cwd=NODE, check=True)
    stamp.write_text(pins)
