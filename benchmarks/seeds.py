"""Large inputs that would take too long to make through a server."""

import io
import random
import secrets
from collections.abc import Iterator
from unittest.mock import Mock

from bench import together
from clients import Client
from PIL import Image
from pypdf import PdfWriter

from backstream.store import open_store
from backstream.store.base import Append, Entry, Key

FILE_BYTES = 5_000_000


async def copy_conversation(url: str, owner: Client, total: int) -> None:
    """Copy the owner's conversation until they have `total`. No server may have the store open."""
    store = await open_store(url, listener=Mock())
    key = Key("bench", owner.headers["x-user"], owner.conversation)
    head = await store.head(key)
    assert head
    length = head.length
    shown = dict(await store.shown(key, 0, length, length))
    records = enumerate(await store.records(key, length), 1)
    entries = [Entry(record, shown.get(number)) for number, record in records]

    def copy(number: int) -> Append:
        name, title = key._replace(conversation=f"copy{number}"), owner.turns[0].question
        return Append(name, secrets.token_hex(8), 0, entries, False, None, title, ())

    for start in range(1, total, 5000):
        await together(store.append(copy(n)) for n in range(start, min(start + 5000, total)))
    await store.close()


def attachments() -> Iterator[tuple[str, bytes]]:
    """Five photos and five PDFs of about `FILE_BYTES` each, as names and bytes."""
    noise = random.Random(0).randbytes
    for number in range(5):
        photo, pdf = io.BytesIO(), io.BytesIO()
        grain = Image.frombytes("RGB", (1000, 750), noise(1000 * 750 * 3))
        grain.resize((4000, 3000)).save(photo, "JPEG", quality=86)
        yield f"photo{number}.jpg", photo.getvalue()
        writer = PdfWriter()
        writer.add_blank_page(595, 842)
        writer.add_attachment("scan", noise(FILE_BYTES))
        writer.write(pdf)
        yield f"scan{number}.pdf", pdf.getvalue()
