"""Reading a picture file, and cutting it to a frame's shape."""

import os
import struct
import warnings
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 160_000_000  # under the 179 million at which Pillow refuses
_PHOTOMETRIC, _INVERTED = ExifTags.Base.PhotometricInterpretation, "white is zero"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_picture(
    path: str | os.PathLike[str], *, formats: tuple[str, ...] | None = None, max_pixels: int = MAX_PIXELS
) -> NDArray[np.uint8]:
    """The picture as uint8 RGB `[height, width, 3]`: upright, and on white where it is transparent.

    An animation gives its first frame. A picture of more than `max_pixels` is refused before it is decoded.
    `formats` names those of Pillow's that may be read, by default all.
    """
    with open(path, "rb") as file:
        try:
            picture = _decode(file, formats, max_pixels)
        except UnidentifiedImageError:
            raise ValueError(f"{path} is not a picture that can be read: save it as JPEG, PNG or WebP") from None
        except Image.DecompressionBombError:
            raise ValueError(f"{path} has more than the limit of {max_pixels:,} pixels: scale it down") from None
        except (OSError, ValueError, SyntaxError, RuntimeError) as error:  # each decoder has its own
            raise ValueError(f"{path} is damaged or cut short: {error}") from error
    if picture.mode.startswith(("I", "F")):
        picture = _to_eight_bits(picture, path)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.array(picture.convert("RGB"))


def fit_picture(pixels: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    """The largest central part that has the aspect of `size`, (height, width), resized to it with antialiasing."""
    return np.array(ImageOps.fit(Image.fromarray(pixels), size[::-1], Image.Resampling.LANCZOS))


def _decode(file: BinaryIO, formats: tuple[str, ...] | None, max_pixels: int) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        picture = Image.open(file, formats=formats)
        if picture.width * picture.height > max_pixels:
            raise Image.DecompressionBombError
        picture.load()
    # Pillow applies a TIFF's WhiteIsZero only up to 8 bits.
    if picture.mode.startswith(("I", "F")) and getattr(picture, "tag_v2", {}).get(_PHOTOMETRIC) == 0:
        picture.info[_INVERTED] = True
    # Not `ImageOps.exif_transpose`, which writes every tag back and so fails on any that a camera mistyped.
    with suppress(SyntaxError, struct.error, KeyError):
        return picture.transpose(_UPRIGHT[picture.getexif()[ExifTags.Base.Orientation]])
    return picture


def _to_eight_bits(grey: Image.Image, path: str | os.PathLike[str]) -> Image.Image:
    """Pillow's own conversion clips at 255 instead of scaling."""
    levels, white = np.asarray(grey, np.float32), 1 if grey.mode == "F" else 65535
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"{path} has levels outside 0 to {white}, so its white is unknown: save it with 8 or 16 bits")
    if _INVERTED in grey.info:
        levels = white - levels
    if "transparency" in grey.info:
        levels = np.where(levels == grey.info["transparency"], white, levels)
    return Image.fromarray((levels * (255 / white)).round().astype(np.uint8))
