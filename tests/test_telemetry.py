"""Spans and metrics, read back through the OpenTelemetry SDK."""

import asyncio

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import MODEL, by_header, serving, turn

from backstream import Context
from backstream.testing import Gate, HTTPError, Reply, Thinking, ToolUse


@pytest.fixture
def recorded(monkeypatch):
    """The global providers can be set only once in a process, so their getters are replaced."""
    exporter, reader = InMemorySpanExporter(), InMemoryMetricReader()
    tracers, meters = TracerProvider(), MeterProvider(metric_readers=[reader])
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: tracers)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: meters)
    yield exporter, reader
    tracers.shutdown()
    meters.shutdown()


def tree(exporter, parent=None):
    spans = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)
    return [
        line
        for span in spans
        if (span.parent and span.parent.span_id) == parent
        for line in [
            f"{span.name} {span.attributes.get('error.type', '')}".strip(),
            *(f"  {line}" for line in tree(exporter, span.context.span_id)),
        ]
    ]


async def test_a_turn_is_one_trace_with_no_content(make_agent, claude, recorded):
    exporter, reader = recorded
    agent = make_agent(name="desk", system="secret", tools=[make_agent(name="billing")])

    @agent.tool
    def look(word: str) -> str:
        """secret"""
        with trace.get_tracer("shop").start_as_current_span("query"):
            pass
        raise ValueError("secret")

    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
    claude.script(
        HTTPError(529, "secret"), Reply(Thinking("secret"), ToolUse("look", {"word": "secret"}))
    )
    claude.script(ToolUse("billing", {"task": "secret"}), "secret", Reply("secret", usage=usage))
    await turn(agent, "secret", user="secret", conversation="c")

    chat = f"chat {MODEL}"
    assert tree(exporter) == [
        "invoke_agent desk",
        f"  {chat} overloaded_error",
        f"  {chat}",
        "  execute_tool look failed",
        "    query",
        f"  {chat}",
        "  execute_tool billing",
        "    invoke_agent billing",
        f"      {chat}",
        f"  {chat}",
    ]
    *_, last, whole = spans = exporter.get_finished_spans()
    assert whole.attributes["gen_ai.conversation.id"] == "c"
    assert last.attributes["gen_ai.usage.input_tokens"] == 321
    assert last.attributes["gen_ai.response.finish_reasons"] == ("end_turn",)
    data = reader.get_metrics_data()
    assert "secret" not in "".join([data.to_json(), *(span.to_json() for span in spans)])
    [scope] = data.resource_metrics[0].scope_metrics
    points = {each.name.removeprefix("gen_ai."): each.data.data_points for each in scope.metrics}
    assert sorted(point.sum for point in points["invoke_agent.inference_calls"]) == [1, 4]
    assert {name: sum(point.count for point in each) for name, each in points.items()} == {
        "invoke_agent.duration": 2,
        "invoke_agent.inference_calls": 2,
        "invoke_agent.tool_calls": 2,
        "client.inference.duration": 5,
        "client.inference.time_to_first_chunk": 4,
        "client.inference.usage.input_tokens": 4,
        "client.inference.usage.output_tokens": 4,
        "execute_tool.duration": 2,
    }


async def test_stop_and_a_wait_for_approval_are_no_failures(agent, claude, store, recorded):
    agent.tool(lambda: "Paid.", name="pay", approve=True)
    claude.script(ToolUse("pay"), Reply("Pa", Gate()))
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.send("Pay")
        row = await tab.until("activity", state="waiting")
        await tab.command("decide", id=row.id, approved=True)
        await tab.until("text")
        await tab.command("stop")
        await tab.done()
    turn, chat = "invoke_agent default", f"  chat {MODEL}"
    assert tree(recorded[0]) == [turn, chat, turn, "  execute_tool pay", chat]


async def test_a_stopped_call_is_no_failure(agent, claude, store, recorded):
    @agent.tool(read_only=True)
    async def wait(ctx: Context) -> None:
        """Wait."""
        ctx.progress("Waiting")
        await asyncio.Future()

    claude.script(ToolUse("wait"))
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.send("Wait")
        await tab.until("activity", progress="Waiting")
        await tab.command("stop")
        await tab.done()
    assert tree(recorded[0])[-1] == "  execute_tool wait"
