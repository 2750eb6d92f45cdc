"""Images with more than eight bits per level, brought down to eight."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from fastecb.data_pipeline.errors import InputError

# A 16-bit image that stays below this looks black, and is most likely a sensor's 8 to 12 bits.
LOOKS_BLACK = 2**12
_SETTING = "data.bit_depth (--bit-depth in predict)"
_DEEP_COLOUR = ("RGB;16", "RGBX;16", "RGBA;16", "LA;16")

Reopen = Callable[[], ImageFile.ImageFile]


class Storage(NamedTuple):
    """What a file's header says of its levels, and Pillow forgets on loading it."""

    stated_bits: int | None = None  # Where the file leaves no doubt of its range.
    white_is_zero: bool = False
    # For 16-bit colour, of which Pillow keeps only the high bytes: a way to decode the file again.
    reopen: Reopen | None = None


def storage_of(image: ImageFile.ImageFile, reopen: Reopen) -> Storage:
    if not image.tile:
        return Storage()
    codec, _, _, arguments = image.tile[0]
    layout, *more = arguments if isinstance(arguments, tuple) else (arguments,)
    if codec.startswith("ppm") and more and more[0] != 65535:
        return Storage(stated_bits=16)  # Pillow stretches the stated maximum to the full range.
    deep_colour = str(layout).startswith(_DEEP_COLOUR) or (codec == "ppm" and layout == "RGB")
    return Storage(
        stated_bits=12 if layout == "I;12" else None,
        white_is_zero=getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0,
        reopen=reopen if deep_colour else None,
    )


def to_eight_bits(image: Image.Image, storage: Storage, bit_depth: int | None, name: object) -> Image.Image:
    """One scale serves a whole data set: stretching each image by itself would erase how bright it is."""
    if image.mode == "F":
        raise InputError(f"{name}: floating-point pixels have no fixed range; save it in 8 or 16 bits")
    if image.mode.startswith("I"):
        levels = np.asarray(image)[..., None]
    elif storage.reopen and _needs_low_bytes(image, bit_depth):
        levels = _colour_levels(storage.reopen, name)
    else:
        return image

    colours = levels[..., :3]
    bits = _bits_in_use(colours, storage.stated_bits or bit_depth, name)
    scaled = (colours >> bits - 8).astype(np.uint8)
    if storage.white_is_zero:
        scaled = 255 - scaled
    if "transparency" in image.info:
        scaled[(colours == image.info["transparency"]).all(axis=2)] = 255
    if levels.shape[2] == 4:
        # Opacity may use all 16 bits where the colours do not.
        opacity = levels[..., 3] >> (8 if int(levels[..., 3].max()) >> bits else bits - 8)
        scaled = np.dstack([scaled, opacity.astype(np.uint8)])
    return Image.fromarray(scaled[..., 0] if scaled.shape[2] == 1 else scaled)


def _bits_in_use(levels: np.ndarray, bit_depth: int | None, name: object) -> int:
    low, high = int(levels.min()), int(levels.max())
    if low < 0 or high >= 2**16:
        raise InputError(f"{name}: levels from {low} to {high} have no fixed range; save it in 8 or 16 bits")
    if bit_depth is None and 0 < high < LOOKS_BLACK:
        raise InputError(
            f"{name}: its brightest level is {high} of 65535, which looks black. Set {_SETTING} to the bits "
            f"that such images use, {max(high.bit_length(), 8)} or more; 16 keeps it dark"
        )
    if bit_depth is not None and high >= 2**bit_depth:
        raise InputError(
            f"{name}: its brightest level, {high}, needs {high.bit_length()} bits, "
            f"but {_SETTING} is {bit_depth}"
        )
    return bit_depth or 16


def _needs_low_bytes(high_bytes: Image.Image, bit_depth: int | None) -> bool:
    if bit_depth is not None:
        return bit_depth < 16
    ranges: Any = high_bytes.getextrema()
    # Not below, as Pillow rounds a PPM's levels.
    return all(brightest <= LOOKS_BLACK >> 8 for _, brightest in ranges[:3])


def _colour_levels(reopen: Reopen, name: object) -> np.ndarray:
    """Told the wrong byte order, Pillow keeps the low bytes: so two decodings give all 16 bits."""

    def decode(order: str) -> np.ndarray:
        image = reopen()
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2:
            raise InputError(f"{name}: few-bit colour in separate planes cannot be read; save it interleaved")
        image.tile = [_with_byte_order(tile, order) for tile in image.tile]
        return np.asarray(image)

    layout = _layout(reopen().tile[0])
    if layout == "LA;16B":
        return decode("").view(">u2")[..., [0, 0, 0, 1]]
    little_endian = layout.endswith("L") or (layout.endswith("N") and sys.byteorder == "little")
    high, low = ("L", "B") if little_endian else ("B", "L")
    return decode(high).astype(np.uint16) << 8 | decode(low)


def _layout(tile: Any) -> str:
    return tile.args[0] if isinstance(tile.args, tuple) else tile.args


def _with_byte_order(tile: Any, order: str) -> Any:
    """With no `order`, grey with opacity is decoded as its four bytes."""
    layout = f"{_layout(tile).partition(';')[0]};16{order}" if order else "RGBA"
    if tile.codec_name == "ppm":
        return tile._replace(codec_name="raw", args=layout)
    return tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
