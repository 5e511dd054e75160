"""The messages that Claude is sent, kept encoded, so that a long history costs a join."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from backstream.events import Attachment
from backstream.records import Block

Role = Literal["user", "assistant"]
THINKING = ("thinking", "redacted_thinking")
_EFFECTS_IN_A_NOTE = 50


class Part(msgspec.Struct, frozen=True, gc=False):
    """One content block."""

    role: Role
    turn: int
    type: str  # The block's, or "file" for an attachment, or "note" for our own words.
    data: bytes
    calls: tuple[str, ...] = ()  # The calls that it makes, answers or reports.
    file: Attachment | None = None

    @classmethod
    def of(cls, role: Role, turn: int, block: Block) -> "Part":
        kind = block["type"]
        call = block.get("id" if kind.endswith("tool_use") else "tool_use_id")
        return cls(role, turn, kind, msgspec.json.encode(block), (str(call),) if call else ())

    @classmethod
    def note(cls, turn: int, text: str, calls: tuple[str, ...] = ()) -> "Part":
        data = msgspec.json.encode({"type": "text", "text": f"[{text}]"})
        return cls("user", turn, "note", data, calls)

    @property
    def size(self) -> int:
        return self.file.size * 4 // 3 if self.file else len(self.data)

    def block(self) -> Block:
        block: Block = msgspec.json.decode(self.data)
        return block


@dataclass
class Effect:
    """A call that may have changed the world. Claude must never lose sight of it."""

    turn: int
    tool: str
    arguments: str
    outcome: str = "unknown"


@dataclass
class History:
    system: bytes = b"null"
    tools: bytes = b"[]"
    parts: list[Part] = field(default_factory=list)
    effects: dict[str, Effect] = field(default_factory=dict)
    turn: int = 0
    proven: int = 0  # How many parts the API has accepted.

    def add(self, role: Role, blocks: Iterable[Block]) -> None:
        self.parts += [Part.of(role, self.turn, block) for block in blocks]

    def with_parts(self, parts: Iterable[Part], *, arguments: bool = True) -> "History":
        """This history with other parts, and a note of the effects that they no longer show."""
        kept = list(parts)
        mentioned = {call for part in kept for call in part.calls}
        if lost := {id: effect for id, effect in self.effects.items() if id not in mentioned}:
            lines = [
                f"- {effect.tool} {effect.arguments if arguments else ''}: {effect.outcome}"
                for effect in list(lost.values())[-_EFFECTS_IN_A_NOTE:]
            ]
            text = (
                f"Part of this conversation was left out. In it, {len(lost)} action(s) were"
                " already taken. Do not repeat them unless asked to. The latest:\n"
            ) + "\n".join(lines)
            place = next((i for i, part in enumerate(kept) if part.turn == self.turn), len(kept))
            kept.insert(place, Part.note(self.turn, text, tuple(lost)))
        same = (i for i, (a, b) in enumerate(zip(kept, self.parts, strict=False)) if a is not b)
        return replace(self, parts=kept, proven=min(self.proven, next(same, len(kept))))

    def without_thinking(self) -> "History":
        """A signature covers all that came before it, so any change there takes thinking along."""
        proven = sum(part.type not in THINKING for part in self.parts[: self.proven])
        parts = [part for part in self.parts if part.type not in THINKING]
        return replace(self, parts=parts, proven=proven)

    def before(self, turn: int) -> "History":
        """Without that turn and later ones. Cutting the end leaves earlier signatures valid."""
        return self.with_parts(part for part in self.parts if part.turn < turn)

    def first_unanswered(self) -> int:
        """The oldest turn with a message or result that the API has never answered."""
        fresh = self.parts[self.proven :]
        turns = (part.turn for part in fresh if part.role == "user" and part.type != "note")
        return next(turns, self.turn)

    def open_server_calls(self) -> set[str]:
        """Calls of this turn that the API has yet to answer. Until then it takes only results."""
        made, answered = set[str](), set[str]()
        for part in reversed(self.parts):
            if part.turn != self.turn:
                break
            (made if part.type.endswith("_tool_use") else answered).update(part.calls)
        return made - answered

    def closed(self) -> "History":
        """Ready for words from the user, with no server call left open."""
        if not (unanswered := self.open_server_calls()):
            return self
        parts = []
        for part in self.parts:
            if part.turn == self.turn and part.calls:
                if part.calls[0] in unanswered:
                    continue
                block = part.block()
                if (block.get("caller") or {}).get("tool_id") in unanswered:
                    del block["caller"]
                    part = Part.of(part.role, part.turn, block)
            parts.append(part)
        return self.with_parts(parts).without_thinking()

    def continued(self) -> "History":
        """Ready for a request, where Claude spoke last and the API would take that as prefill."""
        history = self.closed()
        note = Part.note(self.turn, "Continue, if there is more to do.")
        return replace(history, parts=[*history.parts, note])

    def size(self) -> int:
        """About how many bytes a request takes."""
        return len(self.system) + len(self.tools) + sum([part.size for part in self.parts])
