"""Getting one response from Claude, through failures, overload and rejected histories."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from backstream import events as e
from backstream import files, telemetry, threads
from backstream import records as r
from backstream.claude import repairs, request
from backstream.claude.failure import Failure
from backstream.claude.history import History
from backstream.conversation.hooks import Usage
from backstream.conversation.response import Response
from backstream.conversation.run import FAILED, Run

if TYPE_CHECKING:
    from backstream.claude.client import Claude

log = logging.getLogger(__name__)

_WAITING = e.Activity("retry", "running", "Claude is busy. Trying again shortly")
_LONG_WAIT_S = 1
_NO_COMPACTION = re.compile(r"context_management|compact[-_]20")
_MESSAGES = {
    "transient": "Claude is not available right now. Please try again in a moment.",
    "too_long": "This is too much for Claude to read at once. Please send something shorter.",
}


class Attempts:
    def __init__(self, run: Run, claude: "Claude") -> None:
        self._run = run
        self._claude = claude
        self._history = run.state.history
        self._repairs: Iterator[tuple[r.Repaired, History]] | None = None
        self._repair: r.Repaired | None = None
        self._failures = 0
        self._compacting = False

    async def respond(self) -> None:
        """Add a response to the journal, or fail the turn. Cancelling keeps the text so far."""
        run = self._run
        while True:
            try:
                return await self._attempt()
            except Failure as failure:
                run.feed.rewind()
                if not await self._recover(failure):
                    hint = " Check the API key." if failure.type == "authentication_error" else ""
                    log.error("Gave up on a request for %r: %r.%s", run.key, str(failure), hint)
                    return run.fail(_MESSAGES.get(failure.kind, FAILED))

    async def _attempt(self) -> None:
        run = self._run
        built = await self._build()
        with telemetry.request(run.model, self._claude.provider) as span:
            response = Response(run, span)
            decoder, failed = response.decoder, False
            try:
                await self._claude.stream(built, response, run.limits.stream_idle_s)
            except Failure as failure:
                failed = True
                span.fail(failure.type)
                self._note(response, failure)
                raise
            except asyncio.CancelledError:
                if decoder.finished or (run.turn.stopping and decoder.blocks):
                    self._keep(response)
                raise
            else:
                self._keep(response)
            finally:
                id, reason = decoder.message.get("id", ""), decoder.message.get("stop_reason", "")
                span.finish(id=id, model=response.model, stop_reason=reason, usage=decoder.usage)
                if run.host.hooks("on_usage"):
                    usage = Usage.of(response.model, response.request_id, failed, decoder.usage)
                    run.tell("on_usage", usage)

    async def _build(self) -> request.Request:
        run, history = self._run, self._history
        size, limit = history.size(), run.limits.max_request_bytes
        if size > limit:
            raise Failure("too_long", "request_too_large", f"{size} bytes > {limit} maximum")
        params: dict[str, Any] = run.setup.params | {"model": run.model}
        if run.turn.steps and params.get("tool_choice", {}).get("type") in ("any", "tool"):
            del params["tool_choice"]  # Forced at every step, Claude could never answer.
        if run.turn.container and not self._repair:
            params["container"] = run.turn.container
        built = request.build(
            history,
            await self._files(),
            params,
            words_only=run.turn.unknown,
            may_compact=self._claude.may_compact,
            cache_in_block=self._claude.is_bedrock,
        )
        self._compacting = bool(built.betas)
        return built

    async def _files(self) -> dict[str, bytes]:
        """Each attachment is encoded once, off the event loop, and kept while it is in use."""
        journal, blocks = self._run.journal, {}
        for file in [part.file for part in self._history.parts if part.file]:
            if file.id not in journal.files:
                data = await journal.feed.store.file_data(self._run.key, file.id)
                journal.files[file.id] = await threads.call(_encoded, file, data)
            blocks[file.id] = journal.files[file.id]
        journal.files = blocks
        return blocks

    def _keep(self, response: Response) -> None:
        journal = self._run.journal
        if journal.error:  # The feed is no longer this turn's to write to.
            return
        if self._repair:  # Only now is it known to work, so a bad deploy costs no context.
            log.warning("Repaired the history of %r: %s", self._run.key, self._repair.name)
            journal.add(self._repair)
        record = response.finish()
        journal.add(record, sent=journal.feed.tail())
        if record.stop_reason == "model_context_window_exceeded" and not record.calls:
            journal.add(repairs.trim(journal.state.history, 0.5))

    def _note(self, response: Response, failure: Failure) -> None:
        id, seconds = response.request_id, time.monotonic() - response.began
        log.warning("Request %s for %r failed: %r", id, self._run.key, str(failure))
        attempt = r.Attempted(response.model, str(failure), id, response.decoder.usage, seconds)
        self._run.journal.add(attempt)
        self._run.journal.commit_soon()

    async def _recover(self, failure: Failure) -> bool:
        """Get ready for another attempt, if one can help."""
        if failure.kind == "transient" and await self._back_off(failure):
            return True
        if failure.kind == "rejected" and self._compacting and _NO_COMPACTION.search(str(failure)):
            self._claude.may_compact = False
            return True
        if failure.kind == "permanent" or (failure.kind == "transient" and self._repairs):
            return False
        self._repairs = self._repairs or repairs.for_failure(self._history, failure)
        self._repair, self._history = next(self._repairs, (None, self._history))
        return self._repair is not None

    async def _back_off(self, failure: Failure) -> bool:
        run, limits = self._run, self._run.limits
        self._failures += 1
        wait_s = failure.wait_s
        if wait_s is None:
            wait_s = (
                limits.retry_base_s * min(2 ** (self._failures - 1), 16) * random.uniform(0.75, 1)
            )
            if self._failures == 1 and failure.type == "connection_error":
                wait_s = 0  # Most often a kept-alive connection that the other side had closed.
        if self._failures >= limits.max_attempts or wait_s > limits.max_retry_wait_s:
            fallback = run.setup.fallback_model
            if not failure.overloaded or fallback is None or fallback == run.model:
                return False
            run.model, self._failures = fallback, 0
            return True
        if wait_s >= _LONG_WAIT_S:
            run.feed.publish(_WAITING)
        await asyncio.sleep(wait_s)
        run.feed.rewind()
        return True


def _encoded(file: e.Attachment, data: bytes | None) -> bytes:
    gone = {"type": "text", "text": f"[The attachment {file.name} is no longer stored.]"}
    return msgspec.json.encode(gone if data is None else files.to_block(file, data))
