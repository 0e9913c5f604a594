"""The pages of a PDF, and pictures of any type, as what a model can take. These run in a child process."""

import io
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from turnstream.protocol.limits import MAX_EXTRACTED_BYTES
from turnstream.protocol.messages import ImageContent
from turnstream.protocol.wire import clip, valid_text

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_SIDE = 1_568
"""In pixels. Providers scale a larger picture down, or refuse it."""

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF")
_MAX_PNG_BYTES = 1_000_000
_FEW_CHARS = 200  # A page with less text may be a drawing.


class Page(NamedTuple):
    text: str
    has_pictures: bool


def pdf_pages(data: bytes) -> tuple[list[Page], int]:
    """The first pages, up to the limit on text, and how many there are in all. Raises ValueError."""
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE, FPDF_PAGEOBJ_PATH

    pages, size = list[Page](), 0
    with _opened(data) as pdf:
        for page in pdf:
            text = valid_text(page.get_textpage().get_text_bounded())
            kinds = [FPDF_PAGEOBJ_IMAGE] if len(text) > _FEW_CHARS else [FPDF_PAGEOBJ_IMAGE, FPDF_PAGEOBJ_PATH]
            pages.append(Page(text, any(True for _ in page.get_objects(kinds))))
            page.close()
            if (size := size + len(text.encode())) > MAX_EXTRACTED_BYTES:
                break
        return pages, len(pdf)


def pdf_pictures(data: bytes, indexes: list[int]) -> list[ImageContent]:
    with _opened(data) as pdf:
        pages = [pdf[index] for index in indexes]
        return [_encoded(page.render(scale=MAX_SIDE / max(page.get_size())).to_pil()) for page in pages]


def picture(data: bytes) -> tuple[ImageContent, str] | None:
    """The picture and a note on it, or None if the bytes are none. Raises ValueError."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            frames, note = getattr(image, "n_frames", 1), f"a picture of {image.width} by {image.height} pixels"
            note += f", the first of {frames}" if frames > 1 else ""
            if max(image.size) > MAX_SIDE:
                image.thumbnail((MAX_SIDE, MAX_SIDE))
                return _encoded(ImageOps.exif_transpose(image)), f"{note}, made smaller here"
            image.load()  # A provider would refuse one that is cut short, in every later request too.
            if image.format in _FORMATS[:4] and frames == 1 and len(data) <= _MAX_PNG_BYTES:
                return ImageContent(data=b64encode(data).decode(), mime_type=Image.MIME[image.format]), note
            return _encoded(ImageOps.exif_transpose(image)), note
    except UnidentifiedImageError:
        return None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"It cannot be opened: {clip(str(error), 200)}.") from None


def _encoded(image: "Image") -> ImageContent:
    image.convert("RGBA").save(png := io.BytesIO(), "PNG")
    if png.tell() <= _MAX_PNG_BYTES:
        return ImageContent(data=b64encode(png.getvalue()).decode(), mime_type="image/png")
    image.convert("RGB").save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return ImageContent(data=b64encode(jpeg.getvalue()).decode(), mime_type="image/jpeg")


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(data) as pdf:
            yield pdf
    except pypdfium2.PdfiumError as error:
        raise ValueError(
            f"It cannot be opened: {clip(str(error), 200)} It may be damaged or have a password."
        ) from None
