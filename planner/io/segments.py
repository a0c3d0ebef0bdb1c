"""List the named binary masks that a label file holds, such as 3D Slicer's segments."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from siteadapt.planner.io.dicom_labels import is_dicom_label, open_dicom_label
from siteadapt.planner.io.itk_header import is_nrrd, read_text_header
from siteadapt.planner.io.reading import read_label_layers
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.io.validation import check_file_present, explain_read_errors
from siteadapt.planner.runtime.errors import InputError

# Reads the scan that a label belongs to, or returns None if the label was given without one.
ImageReader = Callable[[], Scan | None]


@dataclass(frozen=True, eq=False)
class Segment:
    """A named mask, which may overlap others. `number` is its value or number in the file.

    `read_mask` returns one boolean channel, on the grid of the scan or on a crop of it.
    """

    name: str
    read_mask: Callable[[ImageReader], Scan]
    number: int | None = None


def list_segments(path: Path) -> list[Segment]:
    """Return the segments that the header of `path` names. No voxel is read."""
    if is_dicom_label(path):
        return _list_dicom_segments(path)
    read_layers = cache(partial(read_label_layers, path))

    def read_mask(layer: int, value: int, _: ImageReader) -> Scan:
        layers = read_layers()
        if layer >= len(layers.array):
            cause = f"names a segment in layer {layer}, but has {len(layers.array)} layer(s)"
            raise InputError(path, cause, "Save it again")
        return layers.replace_array(layers.array[layer : layer + 1] == value)

    return [
        Segment(name, partial(read_mask, layer, value), value)
        for name, layer, value in _parse_slicer_header(path)
    ]


def is_label_map(path: Path) -> bool:
    """Return whether `read_label` can read `path`. Otherwise only its segments can be read."""
    return not is_dicom_label(path) and not any(layer for _, layer, _ in _parse_slicer_header(path))


def read_segment_names(path: Path) -> dict[int, str]:
    """Map each value of a label map to its segment name. Other files give an empty dict."""
    return {value: name for name, _, value in reversed(_parse_slicer_header(path))}


def _list_dicom_segments(path: Path) -> list[Segment]:
    label = open_dicom_label(path)

    def read_mask(number: int, read_image: ImageReader) -> Scan:
        return label.read_mask(number, read_image())

    return [Segment(name, partial(read_mask, n), n) for n, name in label.names.items()]


def _parse_slicer_header(path: Path) -> list[tuple[str, int, int]]:
    """Return the name, layer index and value of each segment of an NRRD file."""
    if not is_nrrd(path) or path.is_dir():
        return []
    with explain_read_errors(path):
        check_file_present(path)
        fields = read_text_header(path).fields
        # Before Slicer 4.11, each segment was a layer with the value 1.
        return [
            (
                name,
                int(
                    fields.get(
                        f"{match[1]}_layer", 0 if f"{match[1]}_labelvalue" in fields else match[2]
                    )
                ),
                int(fields.get(f"{match[1]}_labelvalue", 1)),
            )
            for key, name in fields.items()
            if (match := re.fullmatch(r"(segment(\d+))_name", key))
        ]
