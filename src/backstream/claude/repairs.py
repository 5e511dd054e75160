"""Ways to leave something out of a history that the API turns down, smallest first.

We cannot know every rule, so repairs are tried and not reasoned out. One is journalled only once
the API has accepted it. Each is a pure function, since the journal keeps only its name.
"""

import itertools
from collections.abc import Callable, Iterator

from backstream.claude.failure import Failure
from backstream.claude.history import History, Part
from backstream.records import Repaired

_LEFT_OUT = "This result was left out, because it could not be sent."
_TRIMMED_SHARE = 0.6  # Room to grow, so that the cached prefix lasts.


def _plain(part: Part, turn: int) -> Part | None:
    """Only text, calls and results, with no optional field."""
    if part.file:
        return Part.note(part.turn, f"The attachment {part.file.name} was left out.")
    if part.type == "note":
        return part
    block = part.block()
    match part.type:
        case "text":
            block = {"type": "text", "text": block["text"]}
        case "tool_use":
            block = {name: block[name] for name in ("type", "id", "name", "input")}
        case "tool_result" if isinstance(block["content"], list):
            texts = [item.get("text", f"[{item['type']} left out]") for item in block["content"]]
            block["content"] = "\n".join(texts)
        case "tool_result":
            pass
        case _:
            return None
    return Part.of(part.role, part.turn, block)


def _no_references(part: Part, turn: int) -> Part | None:
    """Citations and callers point at other blocks, which a repair may have dropped."""
    refers = b'"citations":' in part.data or b'"tool_id":' in part.data
    return _plain(part, turn) if refers and part.type in ("text", "tool_use") else part


def _no_files(part: Part, turn: int) -> Part | None:
    """Earlier turns lose their attachments, and the images and documents in their results."""
    return _plain(part, turn) if part.turn < turn and part.type in ("file", "tool_result") else part


def _no_results(part: Part, turn: int) -> Part | None:
    if part.type == "tool_result":
        return Part.of(part.role, part.turn, part.block() | {"content": _LEFT_OUT})
    return _plain(part, turn)


def _words(part: Part, turn: int) -> Part | None:
    return None if part.calls and part.type != "note" else _plain(part, turn)


def _this_turn(part: Part, turn: int) -> Part | None:
    return part if part.turn == turn else None


def _this_message(part: Part, turn: int) -> Part | None:
    own = part.turn == turn and part.role == "user" and part.type in ("text", "file")
    return part if own else None


_CHANGES: dict[str, Callable[[Part, int], Part | None]] = {
    "thinking": lambda part, turn: part,
    "references": lambda part, turn: part,
    "plain": _plain,
    "no_files": _no_files,
    "no_results": _no_results,
    "words": _words,
    "this_turn": _this_turn,
    "this_message": _this_message,
}


def apply(history: History, repair: Repaired) -> History:
    """Make the change to the parts from `start` on. A trim drops those before it."""
    parts = history.parts
    if repair.name == "trim":
        kept = parts[repair.start :]
    elif repair.name == "oldest_files":
        kept = _changed(parts[: repair.start], _no_files, history.turn) + parts[repair.start :]
    else:
        change = _CHANGES[repair.name]
        kept = parts[: repair.start] + _changed(parts[repair.start :], change, history.turn)
    if repair.name != "thinking":  # That one keeps a server call that is still open.
        kept = _paired(_changed(kept, _no_references, history.turn))
    last_resort = repair.name == "this_message"  # Even the arguments in a note are suspect.
    repaired = history.with_parts(kept, arguments=not last_resort).without_thinking()
    if repaired.parts and repaired.parts[-1].role == "assistant":
        repaired = repaired.continued()
    return repaired


def _changed(
    parts: list[Part], change: Callable[[Part, int], Part | None], turn: int
) -> list[Part]:
    return [changed for part in parts if (changed := change(part, turn))]


def _paired(parts: list[Part]) -> list[Part]:
    """A call whose result was dropped goes too, and the other way round."""
    made = {call for part in parts if part.type.endswith("_use") for call in part.calls}
    answered = {call for part in parts if part.type.endswith("_result") for call in part.calls}
    whole = made & answered
    return [part for part in parts if part.type == "note" or whole.issuperset(part.calls)]


def for_failure(history: History, failure: Failure) -> Iterator[tuple[Repaired, History]]:
    """The repairs to try in turn, without those that change nothing new."""
    tried = [history.parts]
    ladders = {
        "too_long": _shorter(history, failure),
        "rejected": _safer(history),
        "transient": _unanswered(history, failure),
    }
    for repair in ladders.get(failure.kind, ()):
        repaired = apply(history, repair)
        if repaired.parts not in tried:
            tried.append(repaired.parts)
            yield repair, repaired


def _unanswered(history: History, failure: Failure) -> Iterator[Repaired]:
    """When one turn after another uses up its attempts, the first may be what breaks the API."""
    outage = failure.overloaded or failure.wait_s or failure.type == "connection_error"
    if not outage and history.first_unanswered() < history.turn:
        yield Repaired("this_turn", history.proven)


def _safer(history: History) -> Iterator[Repaired]:
    yield Repaired("thinking")
    yield Repaired("references")
    yield Repaired("no_files", history.proven)
    yield Repaired("no_files")  # Too many files in all must not cost the one that was just sent.
    # What the API has never accepted is the first suspect. But a rule may also have changed.
    for name in ("plain", "no_results", "words", "this_turn", "this_message"):
        yield Repaired(name, history.proven)
    for name in ("plain", "no_results", "words"):
        yield Repaired(name)
    yield trim(history, 0.5)
    yield Repaired("this_turn")
    yield Repaired("this_message")


def _shorter(history: History, failure: Failure) -> Iterator[Repaired]:
    parts = history.parts
    total = sum(part.size for part in parts)
    share = _TRIMMED_SHARE * min(failure.fits, 1)
    # A huge message that already failed must not push out all the good turns before it.
    if 2 * sum(part.size for part in parts[history.proven :] if part.turn < history.turn) > total:
        yield Repaired("this_turn", history.proven)
    if 2 * sum(part.size for part in parts if part.file or b'"base64"' in part.data) > total:
        yield Repaired("oldest_files", _start_of_newest(parts, share))
    yield trim(history, share)
    yield trim(history, share / 3)
    # This turn alone is too long. Its newest results matter most, then its words.
    yield Repaired("no_results", history.proven)
    yield Repaired("no_results")
    yield Repaired("this_message")


def trim(history: History, share: float) -> Repaired:
    """Keep the newest whole turns that fit in a share of the bytes, and always the last one."""
    parts = history.parts
    start = _start_of_newest(parts, share)
    cut = parts[start - 1].turn if start else 0
    kept = (i for i, part in enumerate(parts) if part.turn > cut or part.turn == history.turn)
    return Repaired("trim", next(kept, len(parts)))


def _start_of_newest(parts: list[Part], share: float) -> int:
    sizes = list(itertools.accumulate(part.size for part in reversed(parts)))
    return sum(size > share * sizes[-1] for size in sizes)
