"""Opening users' images as Pillow pictures. Pillow is imported only when an image turns up."""

import base64
import io
import os
import re
from collections.abc import Mapping
from typing import Any

import xxhash
from transformers.image_utils import is_pil_image, load_image
from transformers.utils import is_vision_available

from .text import quote

Picture = Any  # a `PIL.Image.Image`
MAX_PIXELS = 80_000_000
THUMBNAIL_PIXELS = 192  # along the longer side
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_picture(value: Any) -> bool:
    return is_pil_image(value)


def is_url(source: Any) -> bool:
    return isinstance(source, str) and _URL.match(source) is not None


def open_picture(source: Any, what: str, *, only_header: bool = False) -> Picture:
    """Return an upright RGB copy of an image, as transformers' `load_image` does. Nothing is downloaded.

    Args:
        source: A picture, a file's path or bytes, a `data:` URI, or the dict in which `datasets` stores an image.
        what: What holds the image, as the subject of an error message.
        only_header: Whether to check only the header, which is quick, and to return None.
    """
    if not is_vision_available():
        raise ImportError(f"{what} has an image, which needs Pillow. Install hf_ppo_ext with its `vision` extra.")
    from PIL import Image

    if isinstance(source, Mapping) and source.keys() <= {"bytes", "path"}:
        source = source.get("bytes") or source.get("path")
    if is_url(source):
        raise ValueError(
            f"{what} gives an image as a URL, and the trainer downloads nothing. Save the image as a file, or cast "
            "the column to datasets.Image(), which downloads it."
        )
    if not (is_picture(source) or isinstance(source, str | os.PathLike | bytes)):
        raise ValueError(f"{what} has the image {quote(source)}. Give a PIL image, or a file's path or bytes.")
    is_inline = isinstance(source, bytes) or (isinstance(source, str) and source.startswith("data:"))
    name = "an image" if is_inline or is_picture(source) else f"the image {quote(os.fspath(source))}"
    try:
        if is_inline:
            source = io.BytesIO(source if isinstance(source, bytes) else base64.b64decode(source.partition(",")[2]))
        picture = source if is_picture(source) else Image.open(source)  # this reads only the header
        if 0 < picture.width * picture.height <= MAX_PIXELS:
            return None if only_header else load_image(picture)
    except Exception as error:
        raise ValueError(f"{what} has {name}, which cannot be read: {error}. Replace or remove it.") from error
    raise ValueError(
        f"{what} has {name} of {picture.width:,} × {picture.height:,} pixels. Resize it to between 1 and "
        f"{MAX_PIXELS:,} pixels."
    )


def picture_digest(picture: Picture) -> str:
    """Return a text that is equal for two pictures exactly if their pixels are."""
    return f"{picture.width}×{picture.height} {xxhash.xxh3_128_hexdigest(picture.tobytes())}"


def describe(value: Any) -> str:
    """Write an object as text. A picture's own text would hold its address in memory, and nothing of its pixels."""
    return f"[image {picture_digest(value)[:-24]}]" if is_picture(value) else str(value)


def thumbnail(picture: Picture) -> str:
    """Return a small copy of an RGB picture, as a `data:` URI."""
    small, file = picture.copy(), io.BytesIO()
    small.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    small.save(file, "JPEG", comment=b"")  # the photo's own comment and EXIF data stay out
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
