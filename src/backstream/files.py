"""Files as people have them, made into what Claude can read, or refused with the cause."""

import base64
import hashlib
import io
import re
from typing import Any

from backstream import plain
from backstream.errors import Refused
from backstream.events import Attachment

PDF = "application/pdf"
TEXT = "text/plain"

# Each holds for every model and platform: a 20 MB request, and a window of 200,000 tokens.
MAX_PDF_BYTES = 12_000_000
MAX_PDF_PAGES = 100
MAX_TEXT_BYTES = 400_000
MAX_NAME_CHARS = 200

_IMAGE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*"
    rb"|\0...ftyp(hei[cxms]|hev[cx]|m[is]f1|avi[fs])",
    re.DOTALL,
)
_PDF = re.compile(rb"(\xef\xbb\xbf)?\s{0,1024}%PDF-")
_PACKAGES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # Office files are zip or, if older, OLE.
_OFFICE = (
    (r"\.(xls[xmb]?|ods|numbers)$", b"xl/workbook", "a spreadsheet. Save it as CSV or PDF"),
    (r"\.(doc[xm]?|odt|pages)$", b"word/document", "a Word document. Save it as PDF or text"),
    (r"\.(ppt[xm]?|odp|key)$", b"ppt/presentation", "a presentation. Save it as PDF"),
)


def prepare(
    name: str, data: bytes, *, max_text_bytes: float = MAX_TEXT_BYTES
) -> tuple[Attachment, bytes]:
    """What to store of a file. Its kind is told from its bytes. Blocks, and raises `Refused`."""
    name = _tidy(name)
    if not data:
        raise Refused("unsupported_file", f"{name} is empty.")
    if _IMAGE.match(data):
        from backstream import images

        media_type, data = images.prepare(name, data)
    elif _PDF.match(data) or (b"%PDF-" in data[:1024] and b"\nstartxref" in data[-1024:]):
        media_type, data = PDF, _pdf(name, data)
    elif data.startswith(_PACKAGES):
        raise Refused("unsupported_file", f"{name} is {_package(name, data)}, and attach that.")
    else:
        media_type, data = TEXT, _text(name, data, max_text_bytes)
    digest = hashlib.sha256(name.encode() + b"\0" + data).hexdigest()
    return Attachment(id=digest, name=name, media_type=media_type, size=len(data)), data


def to_block(file: Attachment, data: bytes) -> dict[str, Any]:
    """The content block for what `prepare` returned."""
    if file.media_type == TEXT:
        source = {"type": "text", "media_type": TEXT, "data": data.decode()}
    else:
        encoded = base64.b64encode(data).decode()
        source = {"type": "base64", "media_type": file.media_type, "data": encoded}
    if file.media_type.startswith("image/"):
        return {"type": "image", "source": source}
    return {
        "type": "document",
        "source": source,
        "title": file.name,
        "citations": {"enabled": True},
    }


def _tidy(name: str) -> str:
    name = re.split(r"[/\\]", plain.clean(name[-2000:]))[-1]
    name = "".join(filter(str.isprintable, " ".join(name.split()))).strip()
    if len(name) > MAX_NAME_CHARS:
        name = f"{name[: MAX_NAME_CHARS - 21]}…{name[-20:]}"
    return name if name.strip(".") else "file"


def _package(name: str, data: bytes) -> str:
    for extension, member, advice in _OFFICE:
        if re.search(extension, name, re.IGNORECASE) or member in data:
            return advice
    return "an archive or an Office file. Unpack it or save it as PDF"


def _text(name: str, data: bytes, max_bytes: float) -> bytes:
    from chardet import EncodingEra, detect

    found = detect(data, encoding_era=EncodingEra.MODERN_WEB, prefer_superset=True, max_bytes=2**21)
    if found["encoding"] is None:
        raise Refused(
            "unsupported_file",
            f"{name} is not a kind of file that Claude reads. Attach an image, a PDF or text.",
        )
    text = data.decode(found["encoding"], "replace")
    if not text.strip():
        raise Refused("unsupported_file", f"{name} is empty.")
    if len(data := plain.clean(text).encode()) > max_bytes:
        raise Refused(
            "too_large",
            f"{name} is too long for Claude: a text file can hold {max_bytes / 1000:.0f} KB."
            " Attach a part of it.",
        )
    return data


def _pdf(name: str, data: bytes) -> bytes:
    _check_pdf_size(name, data)
    try:
        try:
            return _read_pdf(name, data, repair=False)
        except Refused:
            raise
        except Exception:  # Viewers forgive much that the API may not, so write those afresh.
            return _read_pdf(name, data, repair=True)
    except Refused:
        raise
    except Exception as error:  # pypdf raises errors of every kind for a damaged file.
        message = f"{name} is a damaged PDF. Save or print it as a new PDF, and attach that."
        raise Refused("unsupported_file", message) from error


def _read_pdf(name: str, data: bytes, *, repair: bool) -> bytes:
    from pypdf import PdfReader, PdfWriter

    reader = PdfReader(io.BytesIO(data), strict=not repair)
    # Many statements are encrypted with an empty password, and open in any viewer.
    if reader.is_encrypted and not reader.decrypt(""):
        message = f"{name} is encrypted with a password. Attach a copy that has none."
        raise Refused("unsupported_file", message)
    if (pages := len(reader.pages)) > MAX_PDF_PAGES:
        message = (
            f"{name} has {pages} pages, and Claude reads {MAX_PDF_PAGES}. Attach a part of it."
        )
        raise Refused("too_large", message)
    if not [page.mediabox for page in reader.pages]:
        raise Refused("unsupported_file", f"{name} has no pages.")
    if repair or reader.is_encrypted:
        PdfWriter(clone_from=reader).write(output := io.BytesIO())
        _check_pdf_size(name, data := output.getvalue())
    return data


def _check_pdf_size(name: str, data: bytes) -> None:
    if len(data) > MAX_PDF_BYTES:
        raise Refused(
            "too_large",
            f"{name} is {len(data) / 1e6:.1f} MB, and a PDF can be {MAX_PDF_BYTES / 1e6:.0f} MB."
            " Compress it, or attach a part of it.",
        )
