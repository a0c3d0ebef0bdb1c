"""One slice with contours and annotations, as an SVG image in true aspect ratio."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from urllib.parse import quote

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from siteadapt.adaptation.reports.pages import encode_data_uri
from siteadapt.adaptation.reports.slices import DISPLAY_ORIENTATION, SliceView, choose_slice_axis
from siteadapt.planner.io.colours import is_grey
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.runtime.text import escape_unprintable

_VOLUME_SIDE_PIXELS, _IMAGE_SIDE_PIXELS, _THUMBNAIL_SIDE_PIXELS = 400, 480, 128
_CANVAS_SIDE = 300  # in SVG units
_DASH_PIXELS = 4
_MAX_PALETTE_SIZE = 256
_PLANE_NAMES = ("axial", "coronal", "sagittal")
_ORIENTATION_MARKS = ("APRL", "SIRL", "SIAP")  # top, bottom, left and right, by axis
_WINDOW_MARGIN = 0.15
_MAX_WINDOW_SLICES = 8
# The fragment #scan hides the contours.
_SVG_STYLE = (
    "text{font:11px sans-serif;fill:#fff;stroke:#000;stroke-width:2.5;stroke-linejoin:round;"
    "paint-order:stroke}#scan:target{display:none}"
)


@dataclass(frozen=True)
class ContourLayer:
    """Outlines the regions of equal value in `regions`.

    A voxel has the colour of its value in `categories`, which defaults to `regions`.
    """

    regions: Scan
    colours: Mapping[int, str]
    categories: Scan | None = None
    is_dashed: bool = False


class PanelRenderer:
    """Renders slices of one scan, with one channel and window, chosen around `structures`.

    `structures` is on the stored grid, and all other masks are in display orientation.
    With `is_zoomed`, panels are cropped to the surroundings of `structures`.
    """

    def __init__(
        self,
        image: Scan | None,
        structures: Scan,
        channel_names: Sequence[str] = (),
        *,
        is_zoomed: bool = False,
    ) -> None:
        self._stored_grid = image or structures
        self._grid = structures.to_orientation(DISPLAY_ORIENTATION)
        self._spacing, self._unit = _get_spacing_and_unit(self._grid, self._stored_grid)
        self._box = _choose_box(self._grid, self._spacing, is_zoomed)
        self._image, self._window, self._channel_title = None, (0.0, 1.0), ""
        if image:
            image = image.to_orientation(DISPLAY_ORIENTATION)
            if _is_rgb(image) and is_grey(image.array):
                image, channel_names = image.replace_array(image.array[:1]), ()
            channels, self._window = _choose_channels_and_window(image, self._grid)
            self._image = image.replace_array(image.array[channels])
            if len(self._image.array) == 1:
                self._channel_title = _name_channel(channel_names, channels.start, len(image.array))

    def render_panel(self, view: SliceView, layers: Sequence[ContourLayer]) -> str:
        """Return a data URI. The markers of `view` that lie in the first layer are drawn."""
        is_flat = 1 in self._grid.shape
        box = tuple(part for axis, part in enumerate(self._box) if axis != view.axis)
        spacing = np.delete(self._spacing, view.axis)
        extent = np.array([part.stop - part.start for part in box]) * spacing
        scale = _CANVAS_SIDE / extent.max()
        height, width = scale * extent
        canvas_height = max(height, _CANVAS_SIDE / 2) if is_flat else _CANVAS_SIDE
        top, left = (canvas_height - height) / 2, (_CANVAS_SIDE - width) / 2
        size = _fit_size(extent, _IMAGE_SIDE_PIXELS if is_flat else _VOLUME_SIDE_PIXELS)

        def embed_image(uri: str) -> str:
            return (
                f"<image x='{left:.1f}' y='{top:.1f}' width='{width:.1f}' height='{height:.1f}' "
                f"preserveAspectRatio='none' href='{uri}'/>"
            )

        parts = [f"<rect width='{_CANVAS_SIDE}' height='{canvas_height:.0f}'/>"]
        if self._image:
            pixels = view.extract_slice(self._image)[:, *box]
            parts.append(embed_image(_encode_slice(pixels, self._window, size)))
        parts += ["<g id='scan'>", embed_image(_draw_contours(view, box, size, layers))]
        for marker in (point for point in view.markers if layers[0].regions.array[0][point]):
            offset = np.delete(marker, view.axis) + 0.5 - [part.start for part in box]
            y, x = scale * spacing * offset + (top, left)
            parts += (
                f"<circle cx='{x:.1f}' cy='{y:.1f}' r='16' fill='none' {stroke}/>"
                for stroke in ("stroke='#000' stroke-width='4.5'", "stroke='#fff' stroke-width='2'")
            )
        parts += ["</g>", *self._annotate_panel(view, canvas_height, scale)]
        svg = (
            "<svg xmlns='http://www.w3.org/2000/svg' "
            f"viewBox='0 0 {_CANVAS_SIDE} {canvas_height:.0f}'>"
            f"<style>{_SVG_STYLE}</style>{''.join(parts)}</svg>"
        )
        return "data:image/svg+xml," + quote(svg, safe="/+=:;,")

    def _annotate_panel(self, view: SliceView, height: float, scale: float) -> Iterator[str]:
        def format_text(text: str, x: float, y: float, anchor: str = "middle") -> str:
            content = escape(escape_unprintable(text))
            return f"<text x='{x:.0f}' y='{y:.0f}' text-anchor='{anchor}'>{content}</text>"

        stored, width = self._stored_grid, _CANVAS_SIDE
        is_oriented = stored.has_position and not stored.storage.has_default_origin
        if (count := self._grid.shape[view.axis]) > 1:
            # Viewers number the slices in the order of the file.
            is_flipped = DISPLAY_ORIENTATION[view.axis] not in (stored.orientation or "IPL")
            number = count - view.index if is_flipped else view.index + 1
            plane = _PLANE_NAMES[view.axis] if is_oriented else "slice"
            yield format_text(f"{plane} {number}/{count}", 6, 14, "start")
        if is_oriented:
            xs, ys = (width / 2, width / 2, 9, width - 9), (14, height - 6, *[height / 2 + 4] * 2)
            yield from map(format_text, _ORIENTATION_MARKS[view.axis], xs, ys)
        yield format_text(self._channel_title, width - 6, 14, "end")
        length = _round_length(width / 4 / scale)
        bar = f"d='M8 {height - 8:.0f}h{length * scale:.1f}'"
        yield f"<path {bar} stroke='#000' stroke-width='4' stroke-linecap='square'/>"
        yield f"<path {bar} stroke='#fff' stroke-width='2'/>"
        is_small = self._unit == "mm" and length < 1
        title = f"{1000 * length:g} µm" if is_small else f"{length:g} {self._unit}"
        yield format_text(title, 8, height - 14, "start")


def render_thumbnail(image: Scan) -> str:
    """Return a thumbnail of the middle slice as a data URI."""
    image = image.to_orientation(DISPLAY_ORIENTATION)
    axis = choose_slice_axis(image)
    pixels = SliceView(axis, image.shape[axis] // 2).extract_slice(image)
    pixels = pixels if _is_rgb(image) else pixels[:1]
    extent = np.delete(np.multiply(image.shape, image.spacing), axis)
    size = _fit_size(extent, _THUMBNAIL_SIDE_PIXELS)
    return _encode_slice(pixels, _compute_full_window(pixels), size, is_exact_size=True)


def _get_spacing_and_unit(grid: Scan, image: Scan) -> tuple[Array, str]:
    if grid.has_position:
        return np.array(grid.spacing), "mm"
    if image.pixel_size:
        return np.array([1, *image.pixel_size[-2:]]), "mm"
    return np.divide(grid.spacing, min(grid.spacing[1:])), "px"


def _choose_box(structures: Scan, spacing: Array, is_zoomed: bool) -> tuple[slice, ...]:
    """Return the whole grid, or a cube around `structures` that spans at least half of it."""
    shape, is_occupied = np.array(structures.shape), structures.array[0]
    if not is_zoomed or not is_occupied.any():
        return tuple(slice(0, size) for size in structures.shape)
    others = ((1, 2), (0, 2), (0, 1))
    first, last = np.array([np.flatnonzero(is_occupied.any(a))[[0, -1]] for a in others]).T
    extents = np.maximum(1.5 * (last + 1 - first), shape / 2) * spacing
    sizes = np.minimum(np.ceil(extents[shape > 1].max(initial=1) / spacing), shape).astype(int)
    starts = np.clip((first + last + 1 - sizes) // 2, 0, shape - sizes)
    return tuple(map(slice, starts.tolist(), (starts + sizes).tolist()))


def _is_rgb(image: Scan) -> bool:
    return len(image.array) == 3 and 1 in image.shape and not image.has_position


def _choose_channels_and_window(image: Scan, structures: Scan) -> tuple[slice, tuple[float, float]]:
    """Return the channel in which `structures` differ most from their surroundings."""
    axis = choose_slice_axis(image)
    occupied = np.flatnonzero([plane.any() for plane in np.moveaxis(structures.array[0], axis, 0)])
    occupied = occupied if len(occupied) else np.array([image.shape[axis] // 2])
    indices = occupied[:: math.ceil(len(occupied) / _MAX_WINDOW_SLICES)]
    step = math.ceil(max(np.delete(image.shape, axis)) / _IMAGE_SIDE_PIXELS)

    def sample_slices(scan: Scan) -> Array:
        return np.moveaxis(scan.array, axis + 1, 1)[:, indices, ::step, ::step]

    pixels = np.nan_to_num(sample_slices(image).astype(np.float32))
    if _is_rgb(image):
        is_8_bit = pixels.min() >= 0 and 64 < pixels.max() <= 255
        return slice(0, 3), (0, 255) if is_8_bit else _compute_full_window(pixels)
    is_inside = sample_slices(structures)[0]
    size = max(3, max(is_inside.shape[1:]) // 8)
    is_around = ndimage.maximum_filter(is_inside, (1, size, size)) & ~is_inside
    if not is_around.any():
        return slice(0, 1), _compute_full_window(pixels[0])
    inside, around = pixels[:, is_inside], pixels[:, is_around]
    spread = np.sqrt(inside.var(axis=1) + around.var(axis=1))
    contrast = np.abs(inside.mean(axis=1) - around.mean(axis=1)) / np.maximum(spread, 1e-12)
    channel = int(np.argmax(contrast))
    # Air and bone beside an organ must not flatten its contrast.
    levels = [*np.percentile(inside[channel], (2, 98)), *np.percentile(around[channel], (20, 85))]
    low, high = float(min(levels)), float(max(levels))
    margin = _WINDOW_MARGIN * (high - low)
    window = max(low - margin, float(pixels[channel].min())), high + margin
    return slice(channel, channel + 1), window if margin else _compute_full_window(pixels[channel])


def _compute_full_window(pixels: Array) -> tuple[float, float]:
    low, high = np.percentile(np.nan_to_num(pixels.astype(np.float32)), (0.5, 99.5))
    return float(low), float(high)


def _name_channel(names: Sequence[str], index: int, count: int) -> str:
    if len(names) == count and not names[index].isdecimal():
        return names[index][:20]
    return f"channel {index + 1}/{count}" if count > 1 else ""


def _fit_size(extent: Array, longer_side: int) -> tuple[int, int]:
    height, width = (max(1, round(side)) for side in extent * longer_side / extent.max())
    return width, height


def _round_length(limit: float) -> float:
    """Return the largest of 1, 2 or 5 times a power of ten that is within `limit`."""
    power = 10.0 ** math.floor(math.log10(limit))
    return max((step * power for step in (2, 5) if step * power <= limit), default=power)


def _encode_slice(
    pixels: Array, window: tuple[float, float], size: tuple[int, int], is_exact_size: bool = False
) -> str:
    """Encode (channel, row, column) as JPEG. The browser enlarges what is smaller than `size`."""
    low, high = window
    steps = (max(1, pixels.shape[axis] // (2 * size[2 - axis])) for axis in (1, 2))
    pixels = pixels[:, *(slice(step // 2, None, step) for step in steps)]  # bounds the memory
    levels = np.nan_to_num((pixels.astype(np.float32) - low) * (255 / ((high - low) or 1)))
    levels = np.moveaxis(np.clip(levels, 0, 255).round().astype(np.uint8), 0, -1)
    image = Image.fromarray(levels if len(pixels) == 3 else levels[..., 0])
    if not is_exact_size:
        size = min(size[0], image.width), min(size[1], image.height)
    content = io.BytesIO()
    image.resize(size, Image.Resampling.BICUBIC).save(content, "JPEG", quality=80, optimize=True)
    return encode_data_uri(content.getvalue(), "image/jpeg")


def _draw_contours(
    view: SliceView, box: tuple[slice, ...], size: tuple[int, int], layers: Sequence[ContourLayer]
) -> str:
    """Return a transparent PNG with lines two pixels wide, each with a dark border."""
    rows, columns = (
        part.start + (2 * np.arange(count) + 1) * (part.stop - part.start) // (2 * count)
        for part, count in zip(box, size[::-1], strict=True)
    )

    def resample_slice(mask: Scan) -> Array:
        return view.extract_slice(mask)[0][rows][:, columns]

    palette = [(0, 0, 0, 0), (0, 0, 0, 140)]
    indices = np.zeros(size[::-1], np.uint8)
    for layer in layers:
        regions = resample_slice(layer.regions)
        categories = resample_slice(layer.categories) if layer.categories else regions
        is_line = _find_outlines(regions)
        if layer.is_dashed:
            y, x = np.ogrid[: size[1], : size[0]]
            is_line &= (x // _DASH_PIXELS + y // _DASH_PIXELS) % 2 == 0
        for category in np.unique(categories[is_line]).tolist():
            if (colour := layer.colours.get(category)) and len(palette) < _MAX_PALETTE_SIZE:
                indices[is_line & (categories == category)] = len(palette)
                palette.append((*ImageColor.getrgb(colour)[:3], 255))
    indices[_dilate_mask(indices > 0) & (indices == 0)] = 1
    image, content = Image.fromarray(indices), io.BytesIO()
    image.putpalette([level for colour in palette for level in colour], "RGBA")
    image.save(content, "PNG")
    return encode_data_uri(content.getvalue(), "image/png")


def _find_outlines(regions: Array) -> Array:
    """Return the two outer pixels of each region. A shared border belongs to the higher value."""
    is_edge = np.logical_or.reduce([other < regions for other in _shift_to_neighbours(regions)])
    edges = _shift_to_neighbours(regions * is_edge)
    return np.logical_or.reduce([is_edge, *(other == regions for other in edges)]) & (regions > 0)


def _dilate_mask(mask: Array) -> Array:
    return np.logical_or.reduce([mask, *_shift_to_neighbours(mask)])


def _shift_to_neighbours(array: Array) -> tuple[Array, ...]:
    padded = np.pad(array, 1)
    return padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
