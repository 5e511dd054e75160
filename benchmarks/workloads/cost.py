"""Server CPU for the same conversations, beside the peers."""

import ssl
import subprocess
from dataclasses import replace

from bench import Bench, Load, Targets
from processes import (
    BASELINE,
    LANGGRAPH,
    OURS,
    PYDANTIC_AI,
    RELAY,
    TOOL_RUNNER,
    TYPESCRIPT,
    VERCEL,
)
from script import PACED, QUICK, Script

PEERS = (BASELINE, TOOL_RUNNER, LANGGRAPH, PYDANTIC_AI, VERCEL, TYPESCRIPT)


def _beat_baseline(must: float, goal: float) -> Targets:
    return {BASELINE.name: (("≥", must), ("≥", goal))}


async def _paced(bench: Bench, case: str, script: Script, **env: str) -> None:
    servers = await bench.start(*(kind.but(kind.name, **env) for kind in (OURS, BASELINE)))
    for _ in bench.rounds():
        await bench.race(case, servers, Load(script, 100, ramp_s=1), _beat_baseline(2, 3))


async def paced(bench: Bench) -> None:
    """100 conversations begin within a second. Each is one paced turn: 40 deltas of 13 bytes,
    one every 25 ms, a tool call, and 120 more deltas."""
    await _paced(bench, "Paced", PACED)


async def paced_90(bench: Bench) -> None:
    """As `paced`, with deltas of 90 bytes."""
    await _paced(bench, "Paced, 90-byte deltas", replace(PACED, delta_chars=90))


async def paced_tls(bench: Bench) -> None:
    """As `paced`, with TLS and gzip between the server and Claude."""
    key, certificate = bench.folder / "key.pem", bench.folder / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    names = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", str(key), "-out", str(certificate)]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    url = await bench.claude.listen(tls)
    env = {"ANTHROPIC_BASE_URL": url, "SSL_CERT_FILE": str(certificate)}
    await _paced(bench, "Paced, TLS and gzip", PACED, **env)


async def paced_peers(bench: Bench) -> None:
    """20 conversations of one paced turn, since the frameworks cannot keep pace with 100 on one
    core. The peers run in two groups, each at the same time as Backstream."""
    ours, *peers = await bench.start(OURS, *PEERS, RELAY)
    targets = {kind.name: (("≥", 3), ("≥", 6)) for kind in (PYDANTIC_AI, LANGGRAPH, VERCEL)}
    for _ in bench.rounds():
        for group in (peers[:3], peers[3:]):
            load = Load(PACED, 20, ramp_s=0.5)
            await bench.race("Paced, 20 conversations", [ours, *group], load, targets)


async def burst(bench: Bench) -> None:
    """20 conversations at once, each one turn with a tool call. Each response is written whole.
    The shorter the turn, the more its fixed cost counts."""
    servers = await bench.start(OURS, BASELINE)
    scripts = (Script(1000), Script(1000, delta_chars=90), Script(160))
    for _ in bench.rounds():
        for script in scripts:
            case = f"Burst, {script.deltas:,} deltas of {script.delta_chars} bytes"
            targets = _beat_baseline(8, 15) if script.deltas == 1000 else None
            await bench.race(case, servers, Load(script, 20), targets)


async def large_input(bench: Bench) -> None:
    """One turn whose tool input arrives in 16-byte fragments, written whole."""
    servers = await bench.start(OURS, BASELINE)
    loads = {size: Load(replace(QUICK, input_chars=size * 1000)) for size in (64, 150, 640)}
    for _ in bench.rounds():
        ours = {}
        for size, load in loads.items():
            targets = _beat_baseline(8, 15) if size >= 150 else None
            costs = await bench.race(f"Input of {size} KB", servers, load, targets)
            ours[size] = costs[OURS.name]
        bench.record("Our growth", "640 KB over 64", ours[640] / ours[64], "x", ("≤", 10))


async def long_conversation(bench: Bench) -> None:
    """One conversation of 100 quick turns, each a tool call and 20 deltas, written whole."""
    servers = await bench.start(OURS, BASELINE)
    for _ in bench.rounds():
        await bench.race("100 turns", servers, Load(QUICK, turns=100), _beat_baseline(1.2, 2))


async def unpaced_peers(bench: Bench) -> None:
    """Every peer on `burst`, `large-input` and `long-conversation`, at sizes that the slowest can
    finish in a second or two."""
    *agents, relay = await bench.start(OURS, *PEERS, RELAY)
    burst, large = Load(Script(1000), 3), Load(replace(QUICK, input_chars=150_000))
    for _ in bench.rounds():
        await bench.race("Burst, 3 conversations of 1,000 deltas", [*agents, relay], burst)
        await bench.race("A tool input of 150 KB", [*agents, relay], large)
        await bench.race("A conversation of 20 quick turns", agents, Load(QUICK, turns=20))
