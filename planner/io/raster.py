"""Read PNG, JPEG, BMP and GIF images, and write PNG and BMP masks."""

import io
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from siteadapt.planner.io.colours import (
    COLOUR_BASE,
    decode_colours,
    decode_palette_label,
    flatten_label_alpha,
)
from siteadapt.planner.io.exif import apply_orientation
from siteadapt.planner.io.formats import get_format_suffix
from siteadapt.planner.io.grids import make_unpositioned_scan
from siteadapt.planner.io.provenance import compute_mask_crc, format_provenance_tag, parse_checksum
from siteadapt.planner.io.scan import Array, Scan, Storage
from siteadapt.planner.io.validation import check_size, make_lossy_label_error
from siteadapt.planner.runtime.errors import InputError

_DECODERS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")
_PNG_BIT_DEPTH_OFFSET = 24
_BMP_RESERVED_BYTES = slice(6, 10)


class _PixelLimitSuspension:
    """Suspends Pillow's process-wide pixel limit while any thread is inside the context.

    Pillow has no limit per call, and `check_size` enforces our own, which is higher.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader_count = 0
        self._saved_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._reader_count == 0:
                self._saved_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._reader_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if self._reader_count == 0:
                Image.MAX_IMAGE_PIXELS = self._saved_limit


_suspended_pixel_limit = _PixelLimitSuspension()


def read_scan(path: Path, *, as_label: bool) -> Scan:
    with _suspended_pixel_limit, Image.open(path, formats=_DECODERS) as image:
        check_size(path, (len(image.getbands()), image.height, image.width))
        is_jpeg = image.format in ("JPEG", "MPO")
        if as_label and is_jpeg:
            raise make_lossy_label_error(path)
        if not is_jpeg and getattr(image, "is_animated", False):
            raise InputError(path, "holds several frames", "Save it as a TIFF stack or as NIfTI")
        image.verify()  # decoding alone skips the checksums of a PNG's pixels
    with _suspended_pixel_limit, Image.open(path, formats=_DECODERS) as image:
        array = _decode_pixels(image, path, as_label)
        orientation = image.getexif().get(ExifTags.Base.Orientation) or 1
        storage = Storage(_read_checksum(image, path), orientation)
    if len(array) in (2, 4) and as_label:
        array = flatten_label_alpha(array)
    elif len(array) in (2, 4):
        storage = replace(storage, alpha="declared")
    return replace(make_unpositioned_scan(apply_orientation(array, orientation)), storage=storage)


def write_mask_file(mask: Scan, reference_path: Path, path: Path) -> None:
    array = mask.array[0, 0]
    file_format = "BMP" if get_format_suffix(path) == ".bmp" else "PNG"
    if array.max() >= COLOUR_BASE:
        array = decode_colours(array)
    elif array.itemsize > (1 if file_format == "BMP" else 2):
        raise InputError(
            reference_path,
            f"gets a {file_format} mask, which cannot hold the value {array.max()}",
            "Convert the image to TIFF",
        )
    content = io.BytesIO()
    if file_format == "BMP":
        Image.fromarray(array).save(content, file_format)
        content.seek(_BMP_RESERVED_BYTES.start)
        content.write(compute_mask_crc(mask.array).to_bytes(4))
    else:
        text = PngImagePlugin.PngInfo()
        text.add_text("Comment", format_provenance_tag(mask.array))
        Image.fromarray(array).save(content, file_format, pnginfo=text)
    path.write_bytes(content.getbuffer())


def _read_checksum(image: Image.Image, path: Path) -> int | None:
    if image.format != "BMP":
        return parse_checksum(image.info.get("Comment"))
    with path.open("rb") as file:
        return int.from_bytes(file.read(_BMP_RESERVED_BYTES.stop)[_BMP_RESERVED_BYTES]) or None


def _decode_pixels(image: Image.Image, path: Path, as_label: bool) -> Array:
    if image.mode == "P" and as_label:
        palette = np.zeros((256, 3), np.uint8)
        entries = np.reshape(image.getpalette() or [], (-1, 3))
        palette[: len(entries)] = entries
        return decode_palette_label(np.asarray(image)[None, None], palette)
    if image.mode in ("P", "PA", "CMYK", "YCbCr"):
        image = image.convert("RGB")
    if image.format == "PNG" and len(image.getbands()) > 1 and _is_16_bit(path):
        import imagecodecs

        pixels = imagecodecs.png_decode(path.read_bytes())  # Pillow would keep the high byte only
    else:
        pixels = np.asarray(image)
    return np.moveaxis(np.atleast_3d(pixels), -1, 0)[:, None]


def _is_16_bit(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1] == 16
