import base64
import io
import random
import struct
import sys
import zipfile
import zlib

import pillow_heif
import pytest
from PIL import Image, PngImagePlugin
from pypdf import PdfReader, PdfWriter

from backstream.errors import Refused
from backstream.files import prepare, to_block

ORIENTATION, GPS = 0x0112, 0x8825


def saved(image, format, **options):
    image.save(output := io.BytesIO(), format, **options)
    return output.getvalue()


def prepared(data):
    file, data = prepare("picture.txt", data)
    image = Image.open(io.BytesIO(data))
    assert file.media_type == Image.MIME[image.format]
    assert max(image.size) <= 2000 and len(base64.b64encode(data)) < 5_000_000
    return image


def close_to(pixel, colour):
    return all(abs(a - b) < 25 for a, b in zip(pixel, colour, strict=True))


def sideways_photo(size):
    """Blue, with a red left half that is the top once upright."""
    image = Image.new("RGB", size, "blue")
    image.paste("red", (0, 0, size[0] // 2, size[1]))
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    exif[GPS] = {1: "N", 2: (51.0, 30.0, 0.0)}
    return image, exif.tobytes()


def heic():
    image, exif = sideways_photo((128, 64))
    pillow_heif.from_pillow(image).save(output := io.BytesIO(), exif=exif)
    return output.getvalue()


def png_claiming(width, height):
    data = saved(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def pdf(pages=1, padding=0, **encryption):
    writer = PdfWriter()
    for _ in range(pages):
        writer.add_blank_page(200, 200)
    writer.add_attachment("padding", bytes(padding))
    if encryption:
        writer.encrypt(**encryption, algorithm="AES-128")
    writer.write(output := io.BytesIO())
    return output.getvalue()


def package(member):
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        archive.writestr(member, "<a/>")
    return output.getvalue()


@pytest.mark.parametrize(
    ("format", "size", "result"),
    [
        ("JPEG", (4032, 3024), (1500, 2000)),
        *((format, (128, 64), (64, 128)) for format in ("JPEG", "PNG", "WEBP", "AVIF", "HEIC")),
    ],
)
def test_photos_are_upright_and_say_nothing_of_where_they_were_taken(format, size, result):
    photo, exif = sideways_photo(size)
    image = prepared(heic() if format == "HEIC" else saved(photo, format, exif=exif))
    assert image.size == result
    assert close_to(image.getpixel((5, 5)), (255, 0, 0))
    assert close_to(image.getpixel((5, result[1] - 5)), (0, 0, 255))
    assert not image.getexif()


def test_other_metadata_is_dropped_too():
    image = Image.new("RGB", (8, 8))
    (info := PngImagePlugin.PngInfo()).add_text("Location", "Baker Street")
    for data in (
        saved(image, "PNG", pnginfo=info),
        saved(image, "JPEG", xmp=b"Baker Street"),
        saved(image, "JPEG", comment=b"Baker Street"),
        saved(image, "JPEG") + b"A motion photo's video, shot in Baker Street",
    ):
        assert b"Baker Street" in data and b"Baker Street" not in prepare("a", data)[1]


def test_a_clean_small_image_is_kept_as_it_is():
    for format in ("PNG", "JPEG", "GIF", "WEBP"):
        data = saved(Image.new("RGB", (8, 8), "red"), format)
        file, stored = prepare("a.bmp", data)
        assert to_block(file, stored)["source"] == {
            "type": "base64",
            "media_type": f"image/{format.lower()}",
            "data": base64.b64encode(data).decode(),
        }


def test_a_wrong_checksum_is_not_passed_on():
    data = bytearray(saved(Image.new("RGB", (8, 8)), "PNG"))
    data[-13] ^= 1
    prepared(bytes(data)).verify()


def test_a_photo_with_a_depth_map_is_one_jpeg():
    photo = Image.new("RGB", (8, 8))
    assert prepared(saved(photo, "MPO", save_all=True, append_images=[photo])).format == "JPEG"


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk(format):
    image = prepared(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), format))
    assert close_to(image.getpixel((0, 0)), (255, 0, 0))


@pytest.mark.parametrize(("format", "mode"), [("PNG", "I;16"), ("TIFF", "I;16B"), ("TIFF", "F")])
def test_16_bit_keeps_its_greys(format, mode):
    image = Image.new(mode, (2, 1), 65535)
    image.putpixel((0, 0), 16384)
    assert list(prepared(saved(image, format)).tobytes()) == pytest.approx([64, 255], abs=1)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_transparency_stays_visible(ink):
    image = Image.new("RGBA", (2, 1), (ink, ink, ink, 0))
    image.putpixel((0, 0), (ink, ink, ink, 255))
    drawn, background = prepared(saved(image, "PNG")).convert("L").tobytes()
    assert drawn == ink and abs(background - ink) > 100


def test_extreme_sizes():
    assert prepared(saved(Image.new("P", (900, 9000)), "PNG")).size == (200, 2000)
    assert prepared(saved(Image.new("L", (1, 9000)), "JPEG")).size == (1, 2000)
    noise = Image.frombytes("RGB", (1200, 1200), random.Random(0).randbytes(3 * 1200**2))
    assert prepared(saved(noise, "BMP")).size == (1200, 1200)


def test_pdfs():
    file, data = prepare("scan.jpg", pdf(100))
    assert data == pdf(100)
    block = to_block(file, data)
    assert (block["title"], block["citations"]) == ("scan.jpg", {"enabled": True})
    assert block["source"]["media_type"] == "application/pdf"


@pytest.mark.parametrize(
    "data",
    [
        pdf(user_password="", owner_password="bank"),
        b"\r\n\r\n" + pdf(),
        pdf().replace(b"\nxref", b"\n\n\nxref"),
    ],
    ids=["opens without a password", "leading lines", "wrong offset"],
)
def test_pdfs_that_viewers_open_are_written_afresh(data):
    data = prepare("statement.pdf", data)[1]
    reader = PdfReader(io.BytesIO(data), strict=True)
    assert data.startswith(b"%PDF") and not reader.is_encrypted and len(reader.pages) == 1


CSV = "Name;Ort;Betrag\r\nJürgen Müller;Köln;19,99 €\r\nRenée Dupré;Besançon;5,00 €\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_csv_from_excel(encoding):
    file, data = prepare("orders.xls", CSV.encode(encoding))
    assert to_block(file, data)["source"] == {
        "type": "text",
        "media_type": "text/plain",
        "data": CSV,
    }


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("id,name\n1,François\n2,Hélène à Genève\n3,Muñoz\n", "cp1252"),
        ("navn;by\nSøren;Århus\nBjørn;Tromsø\n", "cp1252"),
        ("imię;miasto\nŁukasz;Łódź\nMałgorzata;Gdańsk\n", "cp1250"),
        ("名前,都市\n山田太郎,東京\n鈴木花子,大阪\n", "cp932"),
        ("a,b\n" * 80_000 + "Müller,Köln", "utf-8"),
    ],
    ids=["French", "Danish", "Polish", "Japanese", "late"],
)
def test_letters_survive(text, encoding):
    assert prepare("a.csv", text.encode(encoding))[1].decode() == text


@pytest.mark.parametrize(
    "text",
    [
        "BMW,Audi\n1,2\n",
        "MZ,Mozambique\n",
        "ID3,ID4\n",
        "A PDF starts with %PDF-1.7",
        "a",
        "\x1b[31mFAILED\x1b[0m ✓\n",
        "}{)(*&^%$#@!€",
    ],
)
def test_text_that_resembles_something_else(text):
    assert prepare("notes", text.encode())[1] == text.encode()


JPEG = saved(Image.effect_noise((64, 64), 50), "JPEG")
PAGE = Image.new("1", (8, 8))
REFUSALS = {
    "empty": (b"", "unsupported_file", "is empty"),
    "blank": (b"\xef\xbb\xbf \r\n", "unsupported_file", "is empty"),
    "binary": (random.Random(0).randbytes(5000), "unsupported_file", "an image, a PDF or text"),
    "long.txt": (b"word " * 100_000, "too_large", "400 KB"),
    "cut.jpg": (JPEG[:-500], "unsupported_file", "incomplete"),
    "bomb.png": (png_claiming(9000, 9000), "too_large", "pixels"),
    "larger bomb.png": (png_claiming(60_000, 60_000), "too_large", "pixels"),
    "fax.tif": (
        saved(PAGE, "TIFF", save_all=True, append_images=[PAGE]),
        "unsupported_file",
        "as PDF",
    ),
    "locked.pdf": (pdf(user_password="secret"), "unsupported_file", "password"),
    "cut.pdf": (pdf()[:200], "unsupported_file", "damaged"),
    "none.pdf": (pdf(0), "unsupported_file", "no pages"),
    "long.pdf": (pdf(101), "too_large", "101 pages"),
    "heavy.pdf": (pdf(padding=12_000_000), "too_large", "12 MB"),
    "letter.pdf": (package("word/document.xml"), "unsupported_file", "Word.*as PDF"),
    "sheet.csv": (package("xl/workbook.xml"), "unsupported_file", "as CSV"),
    "old.XLS": (b"\xd0\xcf\x11\xe0" + bytes(100), "unsupported_file", "as CSV"),
    "photos.zip": (package("a.jpg"), "unsupported_file", "Unpack"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_the_cause(name):
    data, code, cause = REFUSALS[name]
    with pytest.raises(Refused, match=f"{name} .*{cause}|{name} {cause}") as refusal:
        prepare(name, data)
    assert refusal.value.code == code


def test_heic_without_the_extra_gives_the_install_command(monkeypatch):
    data = heic()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(Refused, match=r"pip install 'backstream\[files\]'"):
        prepare("a.heic", data)


def test_names_and_ids():
    def name(text):
        return prepare(text, b"a")[0].name

    assert name("C:\\fakepath\\Q1  résumé.txt") == "Q1 résumé.txt"
    assert name("../a\r\n\u202e\ud83d.txt") == "a \ufffd.txt"
    assert name("..") == name("") == "file"
    assert len(long := name("x" * 5000 + ".txt")) == 200 and long.endswith(".txt")
    files = [("a", b"bc"), ("a", b"bc"), ("ab", b"c"), ("a", b"b")]
    assert len({prepare(*file)[0].id for file in files}) == 3
