"""`benchmarks/leaks.py` is the same check, with 5,000 turns."""

import gc

from churn import churning


async def test_turns_with_faults_and_closing_tabs_leave_nothing_behind(agent, claude, store):
    gc.freeze()  # Hides what earlier tests hold, and spares each collection a walk through it.
    try:
        async with churning(agent, claude, store) as churn:
            before, after = await churn(30), await churn(60)
    finally:
        gc.unfreeze()
    assert after["turn objects"] == 0
    assert after["tasks"] <= before["tasks"]
    assert after["descriptors"] <= before["descriptors"]
