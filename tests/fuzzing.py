"""What must hold for any bytes from Claude or from a client.

`test_decoder.py` tries seeded mutations. For a longer, guided run, install atheris and run
`python tests/fuzzing.py -max_total_time=120`.
"""

import contextlib
import copy
import json
import random
import sys

import msgspec

from backstream import Refused, Usage, commands
from backstream.claude.decoder import Decoder
from backstream.claude.failure import Failure
from backstream.claude.history import Part

CITATION = {"type": "web_search_result_location", "url": "https://example.com", "title": "A"}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "look"}

# How a block starts, its deltas, and what it comes to.
BLOCKS = [
    (
        {"type": "thinking", "thinking": "", "signature": ""},
        [("thinking", "thinking", "Hm"), ("signature", "signature", "sig")],
        {"thinking": "Hm", "signature": "sig"},
    ),
    ({"type": "redacted_thinking", "data": "xyz"}, [], {}),
    (SEARCH | {"input": {}}, [("input_json", "partial_json", '{"q":1}')], {"input": {"q": 1}}),
    (FOUND, [], {}),
    (
        {"type": "text", "text": ""},
        [("citations", "citation", CITATION), ("text", "text", "14 °C\n\n"), ("text", "text", "🌧")],
        {"text": "14 °C\n\n🌧", "citations": [CITATION]},
    ),
    ({"type": "compaction", "content": None}, [("compaction", "content", "So")], {"content": "So"}),
    ({"type": "future", "words": "a", "more": [1]}, [("future", "words", "b")], {"words": "ab"}),
    (
        CALL | {"input": {}, "caller": {"type": "direct"}},
        [("input_json", "partial_json", piece) for piece in ("", '{"city": "Zü', 'rich"}')],
        {"input": {"city": "Zürich"}},
    ),
]
COMMANDS = [
    {"type": "send", "id": "m1", "text": "Hi", "context": {"tz": "UTC"}, "attachments": ["f"]},
    {"type": "edit", "id": "m2", "turn": "m1", "text": "Hello"},
    {"type": "decide", "id": "a", "approved": True},
    {"type": "answer", "id": "a", "value": [1], "error": None},
    {"type": "stop", "turn": "m1"},
]
ODD = [None, True, -1, 2**70, 1.5, "", " ", "\ud83d", "\0", [], [None], {}, {"type": 1}]
ODD += ["text", "tool_use", "thinking", "error", "message_stop", json.loads("[" * 300 + "]" * 300)]


def events(blocks=BLOCKS, stop_reason="tool_use"):
    usage = {"input_tokens": 5, "output_tokens": 1, "iterations": [{"type": "compaction"}]}
    found = [{"type": "message_start", "message": {"id": "msg_1", "content": [], "usage": usage}}]
    for index, (start, deltas, _) in enumerate(blocks):
        found.append({"type": "content_block_start", "index": index, "content_block": start})
        for kind, field, value in deltas:
            delta = {"type": f"{kind}_delta", field: value}
            found.append({"type": "content_block_delta", "index": index, "delta": delta})
        found.append({"type": "content_block_stop", "index": index})
    usage = {"input_tokens": None, "output_tokens": 9}
    found.append({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage})
    return [*found, {"type": "message_stop"}]


def sse(events):
    frames = (f"event: x\ndata: {json.dumps(it, ensure_ascii=False)}\n\n" for it in events)
    return "".join(frames).encode(errors="backslashreplace")


def with_odd_values(value, random):
    value = copy.deepcopy(value)
    for _ in range(random.randint(1, 2)):
        parent = value
        while parent:
            key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if isinstance(parent[key], dict | list) and parent[key] and random.random() < 0.85:
                parent = parent[key]
            elif random.random() < 0.25:
                del parent[key]
                break
            else:
                parent[key] = json.loads(json.dumps(random.choice(ODD)))
                break
    return value


def with_odd_bytes(data, random):
    at, other = random.randrange(len(data)), random.randrange(len(data))
    insert = random.choice([b"", b"\n", b"\r", b"\xff", b"\\ud83d", b'"', data[other : other + 90]])
    return data[:at] + insert + data[at + random.choice([0, 1, 40]) :]


def decode(*reads):
    """The text that was passed on, and the decoder."""
    decoder = Decoder()
    signals = [signal for read in reads for signal in decoder.feed(read)]
    return "".join(signal for signal in signals if isinstance(signal, str)), decoder


def check_stream(data):
    """It fails cleanly, or gives what can be stored and counted, wherever the reads end."""
    outcomes = []
    for reads in ([data], [data[: len(data) // 3], data[len(data) // 3 :]]):
        try:
            text, decoder = decode(*reads)
        except Failure as failure:
            outcomes.append((failure.type, bool(str(failure).encode())))
            continue
        parts = [Part.of("assistant", 1, block.data) for block in decoder.blocks]
        assert Usage.of("", None, False, decoder.usage).input_tokens >= 0
        outcomes.append((text.encode(), parts, decoder.finished))
    assert outcomes[0] == outcomes[1]


def check_command(frame):
    """It is refused in words that can be sent, or gives a command that can be stored."""
    try:
        command = commands.parse(frame, 10_000)
    except Refused as refusal:
        assert len(msgspec.json.encode([refusal.message, commands.id_of(frame)])) < 3000
    else:
        assert commands.parse(msgspec.json.encode(command), 10**6) == command


def check_mutations(seed):
    chance = random.Random(seed)
    check_stream(sse(with_odd_values(events(), chance)))
    check_stream(with_odd_bytes(sse(events()), chance))
    command = chance.choice(COMMANDS)
    check_command(json.dumps(with_odd_values(command, chance)).encode())
    check_command(with_odd_bytes(json.dumps(command).encode(), chance))


if __name__ == "__main__":
    import pathlib
    import tempfile

    import atheris

    def check(data):
        check_stream(data)
        check_command(data)

    for function in (commands.parse, *vars(Decoder).values()):
        with contextlib.suppress(AttributeError):
            atheris.instrument_func(function)
    with tempfile.TemporaryDirectory() as corpus:
        samples = [sse(events([block])) for block in BLOCKS] + [*map(msgspec.json.encode, COMMANDS)]
        for number, sample in enumerate(samples):
            pathlib.Path(corpus, str(number)).write_bytes(sample)
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()
