"""OpenTelemetry spans and metrics, by the GenAI conventions. No content is ever recorded."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

_SECONDS = [0.01 * 2**power for power in range(17)]
_TOKENS = [4**power for power in range(12)]
_COUNTS = [0, *(2**power for power in range(9))]
_HISTOGRAMS: dict[str, tuple[str, Any]] = {
    "invoke_agent.duration": ("s", _SECONDS),
    "invoke_agent.inference_calls": ("{inference_call}", _COUNTS),
    "invoke_agent.tool_calls": ("{tool_call}", _COUNTS),
    "client.inference.duration": ("s", _SECONDS),
    "client.inference.time_to_first_chunk": ("s", _SECONDS),
    "client.inference.usage.input_tokens": ("{token}", _TOKENS),
    "client.inference.usage.output_tokens": ("{token}", _TOKENS),
    "execute_tool.duration": ("s", _SECONDS),
}

# How many of each operation the current turn has begun.
_steps: ContextVar[Counter[str] | None] = ContextVar("backstream_steps", default=None)


class Span:
    """What the code under a span can report. This one, used when nobody listens, drops it."""

    def fail(self, error_type: str) -> None:
        """Mark a failure that raises nothing. `error_type` is a short code, never a message."""

    def first_chunk(self) -> None:
        """The response has begun. Only the first call counts."""

    def finish(self, *, id: str, model: str, stop_reason: str, usage: dict[str, Any]) -> None:
        """The response has ended. `usage` is as the API sent it."""


_SILENT = nullcontext(Span())


def turn(agent: str, conversation: str, model: str) -> AbstractContextManager[Span]:
    labels = {"agent.name": agent, "request.model": model}
    return _span("invoke_agent", agent, labels, {"conversation.id": conversation})


def request(model: str, provider: str) -> AbstractContextManager[Span]:
    return _span("chat", model, {"provider.name": provider, "request.model": model}, {})


def call(name: str, call_id: str) -> AbstractContextManager[Span]:
    labels = {"tool.name": name, "tool.type": "function"}
    return _span("execute_tool", name, labels, {"tool.call.id": call_id})


def _span(
    operation: str, subject: str, labels: dict[str, str], ids: dict[str, str]
) -> AbstractContextManager[Span]:
    # Whoever sets a provider imports these first, so otherwise we need not.
    if "opentelemetry.trace" not in sys.modules and "opentelemetry.metrics" not in sys.modules:
        return _SILENT
    from opentelemetry import metrics, trace

    instruments = _instruments(trace.get_tracer_provider(), metrics.get_meter_provider())
    if instruments is None:
        return _SILENT
    return _record(*instruments, operation, subject, labels, ids)


@lru_cache(maxsize=1)
def _instruments(tracers: Any, meters: Any) -> tuple[Any, dict[str, Any]] | None:
    placeholders = ("opentelemetry.trace", "opentelemetry.metrics")  # The API's own do nothing.
    if all(type(each).__module__.startswith(placeholders) for each in (tracers, meters)):
        return None
    meter = meters.get_meter("backstream")
    return tracers.get_tracer("backstream"), {
        name: meter.create_histogram(
            f"gen_ai.{name}", unit, explicit_bucket_boundaries_advisory=buckets
        )
        for name, (unit, buckets) in _HISTOGRAMS.items()
    }


@contextmanager
def _record(
    tracer: Any,
    histograms: dict[str, Any],
    operation: str,
    subject: str,
    labels: dict[str, str],
    ids: dict[str, str],
) -> Iterator[Span]:
    """`labels` go on the span and its metrics. `ids` are too many for metrics."""
    from opentelemetry.trace import SpanKind

    labels = _prefixed({"operation.name": operation, **labels})
    outer, steps = _steps.get(), Counter[str]()
    if operation == "invoke_agent":
        _steps.set(steps)
    elif outer is not None:
        outer[operation] += 1
    with tracer.start_as_current_span(
        f"{operation} {subject}",
        kind=SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
        attributes=labels | _prefixed(ids),
        record_exception=False,  # Both would copy the exception's message.
        set_status_on_exception=False,
    ) as current:
        span = _Recording(current, labels)
        try:
            yield span
        except Exception as error:
            if "error.type" not in labels:
                span.fail(type(error).__qualname__)
            raise
        finally:
            prefix = "client.inference" if operation == "chat" else operation
            span.measures[f"{prefix}.duration"] = time.perf_counter() - span.started
            if operation == "invoke_agent":
                _steps.set(outer)
                span.measures["invoke_agent.inference_calls"] = steps["chat"]
                span.measures["invoke_agent.tool_calls"] = steps["execute_tool"]
            for name, value in span.measures.items():
                histograms[name].record(value, labels)


class _Recording(Span):
    def __init__(self, span: Any, labels: dict[str, str]) -> None:
        self.started = time.perf_counter()
        self.measures: dict[str, float] = {}
        self._span = span
        self._labels = labels

    def fail(self, error_type: str) -> None:
        from opentelemetry.trace import StatusCode

        if error_type == "stopped":  # The person asked for that.
            return
        self._labels["error.type"] = error_type
        self._span.set_attribute("error.type", error_type)
        self._span.set_status(StatusCode.ERROR)

    def first_chunk(self) -> None:
        waited = time.perf_counter() - self.started
        self.measures.setdefault("client.inference.time_to_first_chunk", waited)

    def finish(self, *, id: str, model: str, stop_reason: str, usage: dict[str, Any]) -> None:
        if not (id or usage):  # No response began, and zeros would skew the histograms.
            return
        read = usage.get("cache_read_input_tokens") or 0
        written = usage.get("cache_creation_input_tokens") or 0
        tokens = {
            "usage.input_tokens": (usage.get("input_tokens") or 0) + read + written,
            "usage.output_tokens": usage.get("output_tokens") or 0,
        }
        self.measures |= {f"client.inference.{name}": count for name, count in tokens.items()}
        attributes = tokens | {
            "usage.cache_read.input_tokens": read,
            "usage.cache_write.input_tokens": written,
            "response.id": id or None,
            "response.model": model or None,
            "response.finish_reasons": [stop_reason] if stop_reason else None,
        }
        self._span.set_attributes(_prefixed(attributes))


def _prefixed(attributes: dict[str, Any]) -> dict[str, Any]:
    return {f"gen_ai.{name}": value for name, value in attributes.items() if value is not None}
