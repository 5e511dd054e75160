"""The cases in transcripts.json also hold the TypeScript client, in web/test."""

import json
from pathlib import Path

import msgspec
import pytest

from backstream.events import Event
from backstream.transcript import Transcript

CASES = json.loads(Path(__file__).with_name("transcripts.json").read_text())


@pytest.mark.parametrize("watched", [False, True], ids=["read at the end", "read throughout"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_shared_case(case, watched):
    transcript = Transcript()
    for event in msgspec.convert(case["events"], list[Event]):
        transcript.apply(event)
        if watched:
            list(transcript.items)
    assert msgspec.to_builtins(transcript.items) == case["items"]
    assert list(transcript.queue) == case["queue"]
    assert transcript.cursor == case["cursor"]
