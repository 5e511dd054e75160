"""Claude's stream, from bytes to blocks, and clients' frames, from bytes to commands."""

import random

import pytest
from fuzzing import BLOCKS, CALL, check_mutations, decode, events, sse, with_odd_values
from support import outline, turn

from backstream import plain
from backstream.claude.failure import Failure
from backstream.testing import Raw, Reply, ToolUse

STREAM = sse(events())
TEXT = {"type": "text", "text": ""}


def summary(*reads):
    text, decoder = decode(*reads)
    return text, [block.data for block in decoder.blocks], decoder.finished


WHOLE = ("14 °C\n\n🌧", [start | end for start, _, end in BLOCKS], True)


def test_every_block_comes_out_whole_at_any_split():
    for cut in range(len(STREAM) + 1):
        assert summary(STREAM[:cut], STREAM[cut:]) == WHOLE
    assert summary(*(bytes([byte]) for byte in STREAM)) == WHOLE


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"\n", b"\r\n"),
        (b"event: x\n", b""),
        (b"data: ", b"data:"),
        (b"event: x\n", b': comment\n\nevent: ping\ndata: {"type": "ping"}\n\nid: 7\n'),
        (b"event: x\n", b'data: {"type": "future", "index": "a", "delta": [1]}\n\n'),
        (b', "index"', b',\ndata: "index"'),
        (b'"message_stop"}', b'"message_stop"}\n\ndata: [DONE]\n\ndata: junk'),
    ],
)
def test_any_spelling_of_sse_means_the_same(old, new):
    assert summary(STREAM.replace(old, new)) == WHOLE


def test_no_part_of_a_stream_passes_for_all_of_it():
    assert not any(decode(STREAM[:cut])[1].finished for cut in range(0, len(STREAM), 7))


def test_usage_is_overwritten_and_never_added():
    usage = decode(STREAM)[1].usage
    assert (usage["input_tokens"], usage["output_tokens"]) == (5, 9)


def test_an_error_event_is_a_failure():
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "\ud83d"}}
    with pytest.raises(Failure, match="overloaded_error") as raised:
        decode(sse([*events()[:3], error]))
    assert raised.value.kind == "transient"


def test_a_lone_surrogate_is_replaced_wherever_it_is():
    deltas = [("text", "text", "\ud83d!"), ("citations", "citation", {"title": "\ud83d"})]
    call = (CALL, [("input_json", "partial_json", '{"a": "\\ud83d"}')], {})
    text, blocks, _ = summary(sse(events([(TEXT | {"extra": "\udc00"}, deltas, {}), call])))
    assert (text, blocks[0]["extra"], blocks[1]["input"]) == ("\ufffd!", "\ufffd", {"a": "\ufffd"})


def test_a_large_input_is_parsed_once(monkeypatch):
    parsed, loads = [], plain.loads
    monkeypatch.setattr(plain, "loads", lambda data: parsed.append(len(data)) or loads(data))
    pieces = ['{"a": "', *["x" * 16] * 16_384, '"}']
    call = (CALL, [("input_json", "partial_json", piece) for piece in pieces], {})
    _, [block], _ = summary(*(sse([event]) for event in events([call])))
    assert (len(block["input"]["a"]), [size for size in parsed if size > 999]) == (
        2**18,
        [2**18 + 9],
    )


def test_fuzzing_the_decoder_and_the_command_parser():
    for seed in range(600):
        check_mutations(seed)


async def test_no_odd_stream_poisons_a_conversation(agent, claude):
    agent.tool(lambda city="": "Dry", name="look")
    claude.respond = lambda request: "Fine."
    for seed in range(20):
        claude.script(Raw(sse(with_odd_values(events(), random.Random(seed)))))
        await turn(agent, conversation=f"c{seed}")
        assert (await turn(agent, conversation=f"c{seed}")).text == "Fine."
    claude.requests.clear()


@pytest.mark.parametrize(
    ("stop_reason", "shown"),
    [
        ("end_turn", ["One.", "<complete>"]),
        ("stop_sequence", ["One.", "<complete>"]),
        ("tool_use", ["One.", "<complete>"]),
        ("pause_turn", ["One.Two.", "<complete>"]),
        ("compaction", ["One.Two.", "<complete>"]),
        ("max_tokens", ["One.", "<length>"]),
        ("model_context_window_exceeded", ["One.", "<length>"]),
        ("refusal", ["<refused>"]),
        ("schema_enforcement_failed", ["<error>"]),
        ("server_timeout", ["One.", "<error>"]),
    ],
)
async def test_every_stop_reason(agent, claude, stop_reason, shown):
    claude.script(Reply("One.", stop_reason=stop_reason))
    claude.respond = lambda request: "Two."
    assert outline((await turn(agent, conversation="c")).items)[1:] == shown
    assert outline((await turn(agent, conversation="c")).items)[1:] == ["Two.", "<complete>"]


async def test_an_incomplete_block_is_taken_back(agent, claude):
    blocks = [(TEXT, [("text", "text", text)], {}) for text in ("Kept. ", "Dropped. ", "Also.")]
    stream = events(blocks, "end_turn")
    stream[6]["incomplete"] = True
    claude.script(Raw(sse(stream), seed=1), "Yes.")
    assert (await turn(agent, conversation="c")).text == "Kept. Also."
    await turn(agent, conversation="c")
    assert b"Dropped" not in claude.requests[1].raw


@pytest.mark.parametrize(
    ("input", "stop_reason", "runs"),
    [("", None, 1), ('{"city": "Lon', "max_tokens", 0), ('{"city": London}', None, 0)],
)
async def test_missing_cut_or_invalid_input_is_stored_as_empty(
    agent, claude, input, stop_reason, runs
):
    ran = []
    agent.tool(lambda city="": ran.append(city), name="look")
    claude.script(Reply(ToolUse("look", input), stop_reason=stop_reason))
    claude.respond = lambda request: "Fine."
    await turn(agent, conversation="c")
    await turn(agent, conversation="c")
    assert claude.requests[-1].blocks("tool_use")[0]["input"] == {}
    assert (len(ran), claude.requests[1].tool_results[0].is_error) == (runs, not runs)
