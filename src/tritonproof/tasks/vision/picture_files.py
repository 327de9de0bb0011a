"""Read and write the files of pictures."""

import io
import warnings
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tritonproof.errors import InputError, first_line

_MAX_PIXELS = 120_000_000


def open_picture(source: str | bytes, where: str, upright: bool = True) -> Any:
    """Open a file or its bytes in RGB, as transformers does. By default it is turned upright."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file,
        ):
            if file.width * file.height > _MAX_PIXELS:
                raise ValueError(f"it has more than {_MAX_PIXELS:,} pixels, which is the limit")
            file.load()
            # Pillow turns the picture first, and may then fail to write damaged EXIF anew.
            with suppress(Exception):
                if upright:
                    ImageOps.exif_transpose(file, in_place=True)
            return file.convert("RGB")
    except Exception as error:  # Each decoder has errors of its own.
        is_unknown = isinstance(error, UnidentifiedImageError)
        reason = "it is in no known image format" if is_unknown else first_line(error)
        raise InputError(f"{where}: cannot read the image: {reason}. Mend or remove it.") from error


def size_of(source: str | bytes, where: str) -> tuple[int, int]:
    """Return the width and height that `open_picture` would give, with no need to decode it."""
    with (
        suppress(Exception),
        Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file,
    ):
        # A PNG keeps its EXIF after its pixels, and reading that far decodes them.
        exif = file.getexif() if file.format != "PNG" or "exif" in file.info else {}
        is_turned = exif.get(ExifTags.Base.Orientation) in range(5, 9)
        return (file.height, file.width) if is_turned else file.size
    return tuple(open_picture(source, where).size)


def saved(picture: Any, kind: str = "PNG", **options: Any) -> bytes:
    """Return a picture as the bytes of a file."""
    file = io.BytesIO()
    # The default level takes several times as long as a small model does.
    picture.save(file, kind, **({"compress_level": 1} if kind == "PNG" else {}) | options)
    return file.getvalue()
