"""Any picture as a small, upright and opaque one, with nothing that says where it was taken."""

import io
import threading

from PIL import Image, ImageOps, ImageStat, JpegImagePlugin

from backstream.errors import ConfigError, Refused

MAX_SIDE = 2000  # The API's limit once a conversation holds more than 20 images.
MAX_BYTES = 3_700_000  # Under 5 MB as base64.
MAX_PIXELS = 64_000_000
MAX_JPEG_PIXELS = 170_000_000  # A JPEG decodes at up to 1/8 scale.

_SENT_AS_IS = ("JPEG", "PNG", "GIF", "WEBP")
_HARMLESS_INFO = {
    *("jfif", "jfif_version", "jfif_unit", "jfif_density", "progressive", "progression"),
    *("dpi", "aspect", "gamma", "srgb", "chromaticity", "icc_profile", "interlace"),
    *("version", "background", "duration", "loop", "timestamp"),
}
# A small file can decode to hundreds of megabytes, so uploads take turns.
_DECODING = threading.BoundedSemaphore(2)


def prepare(name: str, data: bytes) -> tuple[str, bytes]:
    """The media type and bytes to send. Raises `Refused`."""
    try:
        with _DECODING, _open(name, data) as image:
            return _fit(name, image, data)
    except Refused:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels(name) from None
    except Exception as error:  # Decoders raise errors of every kind for a damaged file.
        message = f"{name} is a damaged or incomplete image. Save it again as JPEG or PNG."
        raise Refused("unsupported_file", message) from error


def _open(name: str, data: bytes) -> Image.Image:
    if data[4:8] == b"ftyp" and b"avi" not in data[8:32]:
        try:
            from pillow_heif import HeifImageFile
        except ImportError:
            cause = ConfigError.missing_extra("On the server, HEIC", "files")
            message = f"{name} is a HEIC photo. Save it as JPEG, and attach that. {cause}"
            raise Refused("unsupported_file", message) from None
        return HeifImageFile(io.BytesIO(data))  # type: ignore[no-untyped-call]
    return Image.open(io.BytesIO(data), formats=[*_SENT_AS_IS, "BMP", "TIFF", "AVIF"])


def _fit(name: str, image: Image.Image, data: bytes) -> tuple[str, bytes]:
    kind = "JPEG" if image.format == "MPO" else image.format  # A photo with a depth or HDR map.
    if image.width * image.height > (MAX_JPEG_PIXELS if kind == "JPEG" else MAX_PIXELS):
        raise _too_many_pixels(name)
    animated = getattr(image, "is_animated", False)
    if kind == "TIFF" and animated:
        raise Refused("unsupported_file", f"{name} has several pages. Save it as PDF.")
    small = _scaled(image) == image.size and len(data) <= MAX_BYTES
    image.draft(None, _scaled(image))
    image.load()

    fits = kind in _SENT_AS_IS and small and not animated
    simple = image.mode in ("RGB", "RGBA", "L", "P", "1") and not _see_through(image)
    if fits and simple and _bare(image, data):
        return f"image/{str(kind).lower()}", data

    image = _opaque(_eight_bit(ImageOps.exif_transpose(image)))
    image = image.resize(_scaled(image), Image.Resampling.LANCZOS, reducing_gap=3)
    image.info = {}
    # Text in a screenshot stays sharp as PNG.
    if kind not in ("JPEG", "HEIF", "AVIF") and len(data := _save(image, "PNG")) <= MAX_BYTES:
        return "image/png", data
    data = _save(image, "JPEG", quality=88)
    return "image/jpeg", data if len(data) <= MAX_BYTES else _save(image, "JPEG", quality=60)


def _scaled(image: Image.Image) -> tuple[int, int]:
    scale = min(1, MAX_SIDE / max(image.size))
    return max(1, round(image.width * scale)), max(1, round(image.height * scale))


def _bare(image: Image.Image, data: bytes) -> bool:
    """Whether the file is sound, and holds only the picture."""
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        # Phones add segments of their own, and append a video to a motion photo.
        segments = {segment for segment, _ in image.applist}
        if not segments <= {"APP0", "APP2"} or data.find(b"\xff\xd9") != len(data) - 2:
            return False
    elif image.format == "PNG":
        try:  # Pillow ignores wrong checksums when it loads, and other decoders do not.
            Image.open(io.BytesIO(data)).verify()
        except (OSError, SyntaxError):
            return False
    return image.info.keys() <= _HARMLESS_INFO


def _eight_bit(image: Image.Image) -> Image.Image:
    if not image.mode.startswith(("I", "F")):
        return image
    # Plain conversion clips at 255, which turns a 16-bit scan white.
    image = image.convert("F")
    brightest = image.getextrema()[1]
    factor = 255 / brightest if isinstance(brightest, float) and brightest > 0 else 1
    return image.point(lambda value: value * factor).convert("L")


def _see_through(image: Image.Image) -> bool:
    if not image.has_transparency_data:
        return False
    return image.convert("RGBA").getchannel("A").getextrema() != (255, 255)


def _opaque(image: Image.Image) -> Image.Image:
    if not _see_through(image):
        return image if image.mode in ("RGB", "L") else image.convert("RGB")
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    # A white logo would vanish on white, as black text would on black.
    light = alpha.getbbox() and ImageStat.Stat(image.convert("L"), alpha).mean[0] > 200
    backdrop = Image.new("RGB", image.size, "dimgray" if light else "white")
    backdrop.paste(image, mask=alpha)
    return backdrop


def _save(image: Image.Image, format: str, **options: int) -> bytes:
    image.save(output := io.BytesIO(), format, **options)
    return output.getvalue()


def _too_many_pixels(name: str) -> Refused:
    return Refused("too_large", f"{name} has too many pixels. Scale it down, and attach that.")
