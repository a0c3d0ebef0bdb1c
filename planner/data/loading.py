"""Load a case's image and label onto one grid."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from siteadapt.planner.data.case import Case
from siteadapt.planner.data.label_parts import pad_label, read_label_parts
from siteadapt.planner.data.masks import describe_mask_image, is_mask_like, is_probable_mask
from siteadapt.planner.data.pairing import check_numbered_images
from siteadapt.planner.data.sequences import describe_sequences
from siteadapt.planner.io.channels import ChannelHints
from siteadapt.planner.io.colours import is_grey
from siteadapt.planner.io.exif import orient_label
from siteadapt.planner.io.grids import align_to_grid
from siteadapt.planner.io.reading import read_image
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.io.segments import ImageReader
from siteadapt.planner.runtime.errors import InputError, raise_problems

_MAX_PLAIN_MASK_VALUES = 16


@dataclass(frozen=True, eq=False)
class LoadedCase:
    """A case's voxels in memory.

    `label` holds the file's values after `case.value_map`, in the image's storage order.
    """

    case: Case
    image: Scan
    label: Scan | None
    content_hash: str


def load_case(case: Case, *, with_label: bool) -> LoadedCase:
    """Read the image, and the label if `with_label` is true; otherwise it is never opened."""
    raise_problems(case.problems + (case.label_problems if with_label else ()))
    get_label = cache(lambda: load_label(case)) if with_label and case.label else None
    if case.model_input and case.has_inferred_channels:
        count = case.model_input.channel_count
        if count > 1 or len(case.images) > 1:
            context = f"the model takes {count} channel(s) without such names"
            raise_problems([describe_sequences(case, context)])
    image = read_image(case.images, _build_channel_hints(case, get_label))
    if image.is_unedited_output:
        raise InputError(
            next(path for path in case.images if read_image([path]).is_unedited_output),
            "is siteadapt's own unedited prediction, not a scan",
            "Move it out of the directory of images",
        )
    check_model_input(case, image)
    image = _reorder_channels(image, case)
    label = _align_label(load_label(case, image), image, case) if get_label else None
    return LoadedCase(case, image, label, compute_content_hash(image))


def check_model_input(case: Case, image: Scan) -> None:
    """Refuse an image of another kind than the training images of the model that takes it."""
    if not (model_input := case.model_input):
        return
    if model_input.colour:
        check_numbered_images(case)
    if model_input.mask_like is None:
        # The model may take phantoms, so a label of its own shows that the image is the input.
        is_mask = not case.label and all(
            is_mask_like(channel, _MAX_PLAIN_MASK_VALUES) for channel in image.array
        )
    else:
        is_mask = not model_input.mask_like and all(map(is_mask_like, image.array))
    if is_mask and is_probable_mask(case, image.array):
        raise_problems([describe_mask_image(case, "but the model takes scans")])


def _build_channel_hints(case: Case, get_label: Callable[[], Scan] | None) -> ChannelHints:
    get_label_shape = (lambda: get_label().shape) if get_label else None
    if model_input := case.model_input:
        return ChannelHints(model_input.channel_count, model_input.is_volumetric, get_label_shape)
    return ChannelHints(len(case.channel_names or ()) or None, None, get_label_shape)


def _align_label(label: Scan, image: Scan, case: Case) -> Scan:
    assert case.label is not None
    if label.is_unedited_output and not case.accepts_predictions:
        raise InputError(
            case.label,
            "is siteadapt's own unedited prediction, not a reference label",
            "Correct it, or pass --accept-predictions if you have reviewed it and it is right",
        )
    label = pad_label(label, image, case.label)
    return align_label_to_grid(orient_label(label, image, case.label), image, str(case.label))


def load_label(case: Case, image: Scan | None = None) -> Scan:
    """Read the label and apply `case.value_map`. Named masks may need the grid of `image`.

    A case that consists of a label file alone has that file in `images`.
    """
    label = read_label_parts(case, (lambda: image) if image else make_image_reader(case))
    return label.replace_array(_map_values(label.array, case.value_map))


def make_image_reader(case: Case) -> ImageReader:
    """Return a function that reads the first image of `case` once, for its grid."""
    has_image = case.label is not None and case.images != (case.label,)
    hints = _build_channel_hints(case, None)
    return cache(lambda: read_image(case.images[:1], hints) if has_image else None)


def _map_values(array: Array, value_map: tuple[tuple[int, int], ...]) -> Array:
    if not value_map:
        return array
    max_stored = int(array.max())
    dtype = np.min_scalar_type(max(max_stored, *(new for _, new in value_map)))
    table = np.arange(max_stored + 1, dtype=dtype)
    for stored, new in value_map:
        if stored <= max_stored:
            table[stored] = new
    mapped = table[array]
    return mapped.astype(np.min_scalar_type(int(mapped.max())), copy=False)


def _reorder_channels(image: Scan, case: Case) -> Scan:
    order, channel_count = case.channel_order, len(image.array)
    if order is None or order == tuple(range(channel_count)):
        return image
    if max(order) >= channel_count or 1 < len(case.images) != channel_count:
        raise InputError(
            case.images[0],
            f"gives its case {channel_count} channel(s), but {len(order)} are named",
            "Give the case one grey image for each named channel",
        )
    return image.replace_array(image.array[list(order)])


def align_label_to_grid(label: Scan, grid: Scan, name: str) -> Scan:
    """Reorient `label` to the storage order of `grid`, or refuse it if its geometry differs."""
    aligned = align_to_grid(label, grid, name, "its scan")
    return aligned.replace_array(np.ascontiguousarray(aligned.array))


def compute_content_hash(image: Scan) -> str:
    """Hash the voxels and the shape, which are the same in any format and storage order."""
    # SAR is NIfTI's RAS, which most scans reach without a transpose.
    array = image.to_orientation("SAR").array
    array = array[:1] if is_grey(array) else array
    hasher = hashlib.sha256(repr(array.shape).encode())
    plane = np.empty(array.shape[2:], "<f4")
    for channel in array:
        for stored in channel:
            hasher.update(np.add(stored, 0.0, out=plane).data)  # adding converts -0.0 to 0.0
    return hasher.hexdigest()[:32]
