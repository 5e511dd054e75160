"""The agent that every Python server runs. `node/job.mjs` is the same."""

import time

MODEL = "claude-sonnet-5-6"
SYSTEM = "You are a careful assistant. Save a note before you answer."
MAX_TOKENS = 64_000


def receipt(text: str) -> str:
    """Tells the stand-in how much input the tool got, and when it finished."""
    return f"@@saved-{len(text)}-{time.monotonic_ns()}@"


async def save_note(text: str) -> str:
    """Save a note."""
    return receipt(text)
