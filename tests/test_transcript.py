"""The cases in transcripts.json also hold the TypeScript client, in web/test."""

import json
from pathlib import Path

import msgspec
import pytest

from backstream import events as e
from backstream.transcript import Transcript, compact

CASES = json.loads(Path(__file__).with_name("transcripts.json").read_text())


@pytest.mark.parametrize("watched", [False, True], ids=["read at the end", "read throughout"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_shared_case(case, watched):
    transcript = Transcript()
    for event in msgspec.convert(case["events"], list[e.Event]):
        transcript.apply(event)
        if watched:
            list(transcript.items)
    assert msgspec.to_builtins(transcript.items) == case["items"]
    assert list(transcript.queue) == case["queue"]
    assert transcript.cursor == case["cursor"]


def test_a_turn_is_folded_without_the_turns_before_it(monkeypatch):
    transcript, folded = Transcript(), []
    monkeypatch.setattr(
        "backstream.transcript.compact", lambda events: folded.extend(events) or compact(events)
    )
    before = transcript.items
    for id in map(str, range(100)):
        for event in (e.User(id, "Hi"), e.Text("Hello."), e.Done("complete"), e.Checkpoint(id)):
            transcript.apply(event)
    assert (before, len(transcript.items), len(folded)) == ([], 300, 300)
