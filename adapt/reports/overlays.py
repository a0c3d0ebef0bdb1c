"""The overlays of all reports. Masks are on the image's grid, with class indices or object ids.

A colour denotes a structure or a match category, and a dashed line a reference: white for a
label, and orange for the reference model.
"""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from siteadapt.adaptation.reports.panels import ContourLayer, PanelRenderer
from siteadapt.adaptation.reports.slices import (
    DISPLAY_ORIENTATION,
    SliceView,
    choose_views,
    find_detached_component,
    find_false_island,
    list_stack_views,
)
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.labels import IGNORE_INDEX, Labels
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.metrics.matching import MATCH_CATEGORIES, classify_object_matches

# None of these is among the colours of `get_series_colour`, which denote models and sites.
_COLOURS = ("#ffe600", "#1ae0ff", "#ff4de1", "#66ff33", "#ff3333", "#b399ff")
_CATEGORY_COLOURS = dict(zip(MATCH_CATEGORIES, (_COLOURS[i] for i in (3, 1, 4, 5, 2)), strict=True))
_REFERENCE_COLOURS = dict.fromkeys(range(1, IGNORE_INDEX), "#ffffff")
_REFERENCE_MODEL_COLOURS = dict.fromkeys(range(1, IGNORE_INDEX), "#ff9955")
_GOLDEN_RATIO_FRACTION = 0.618
_MAX_STACK_SLICES = 40


@dataclass(frozen=True)
class CaseImages:
    """Data URIs of SVG panels. Each of `rows` shows one mask, on the same slices.

    `stack` holds consecutive slices to step through. With the fragment #scan, a URI has no contour.
    """

    rows: tuple[tuple[str, ...], ...]
    legend: dict[str, str]
    has_markers: bool = False
    has_reference: bool = False
    stack: tuple[str, ...] = ()


def build_legend(labels: Labels) -> dict[str, str]:
    """Return the colour of each structure."""
    if len(labels.names) == 1 and labels.names[0].isdecimal():
        return {"mask": _COLOURS[0]}
    names = (f"structure {name}" if name.isdecimal() else name for name in labels.names)
    return {name: _get_structure_colour(index) for index, name in enumerate(names)}


def get_channel_names(case: Case) -> tuple[str, ...]:
    """Return the names that `case` states, in the order in which its channels are loaded."""
    names, order = case.channel_names or (), case.channel_order
    return tuple(names[index] for index in order) if order and len(order) == len(names) else names


def encode_classes(mask: Scan, labels: Labels) -> Scan:
    """Convert the label values of a prediction to class indices. Object ids are unchanged."""
    return mask if labels.instances else mask.replace_array(labels.encode_mask(mask.array))


def render_errors(
    image: Scan | None,
    reference: Scan,
    predictions: Sequence[Scan],
    labels: Labels,
    channel_names: Sequence[str] = (),
) -> CaseImages:
    """Return a row for `reference` and for each prediction, through the largest error."""
    masks = [reference, *predictions]
    expected, *predicted = (_get_classes(mask, labels) for mask in masks)
    is_annotated = expected.array[0] != IGNORE_INDEX
    is_shown = np.logical_or.reduce([mask.array > 0 for mask in masks])
    if not labels.instances:
        is_shown &= reference.array != IGNORE_INDEX
    errors = ((mask.array[0] != expected.array[0]) & is_annotated for mask in predicted)
    error = max(errors, key=np.count_nonzero)
    semantic = [] if labels.instances else predicted  # a false object has its own colour
    islands = [find_false_island(mask, expected.array[0]) for mask in semantic]
    region = error if error.any() else (expected.array[0] > 0) & is_annotated
    views = choose_views(expected, region, [*filter(None, islands)])
    if labels.instances:
        outline = ContourLayer(_orient_mask(reference), _REFERENCE_COLOURS, expected, True)
        rows = [[outline], *(_make_match_layers(mask, reference) for mask in predictions)]
    else:
        outline = ContourLayer(expected, _REFERENCE_COLOURS, is_dashed=True)
        rows = [[_make_layer(reference, labels)]]
        rows += [[_make_layer(mask, labels), outline] for mask in predictions]
    renderer = PanelRenderer(
        image, reference.replace_array(is_shown), channel_names, is_zoomed=True
    )
    legend = _CATEGORY_COLOURS if labels.instances else build_legend(labels)
    return CaseImages(_render_rows(renderer, views, rows), legend, any(islands), has_reference=True)


def render_change(
    image: Scan, before: Scan, after: Scan, labels: Labels, channel_names: Sequence[str] = ()
) -> CaseImages:
    """Return a row for each of two masks, through their largest difference."""
    old, new = (_get_classes(mask, labels).array[0] for mask in (before, after))
    is_different = old != new
    views = choose_views(_orient_mask(image), is_different if is_different.any() else new > 0)
    structures = image.replace_array((before.array > 0) | (after.array > 0))
    renderer = PanelRenderer(image, structures, channel_names)
    rows = [[_make_layer(mask, labels)] for mask in (before, after)]
    return CaseImages(_render_rows(renderer, views, rows), build_legend(labels))


def render_mask(
    image: Scan,
    mask: Scan,
    labels: Labels,
    channel_names: Sequence[str] = (),
    *,
    reference: Scan | None = None,
    with_stack: bool = False,
) -> CaseImages:
    """Return one row through the largest disagreement with `reference`, or the largest area.

    `reference` holds another model's class indices.
    """
    classes, layers = _get_classes(mask, labels), [_make_layer(mask, labels)]
    region = is_foreground = classes.array[0] > 0
    is_shown = mask.array > 0
    if reference:
        other = _get_classes(reference, labels)
        layers.append(ContourLayer(other, _REFERENCE_MODEL_COLOURS, is_dashed=True))
        is_different = classes.array[0] != other.array[0]
        region = is_different if is_different.any() else region
        is_foreground, is_shown = is_foreground | is_different, is_shown | (reference.array > 0)
    # In a 2D image every component is visible.
    island = None if labels.instances or 1 in mask.shape else find_detached_component(classes)
    views = choose_views(classes, region, [island] if island else [])
    stack = list_stack_views(classes, is_foreground, _MAX_STACK_SLICES) if with_stack else []
    renderer = PanelRenderer(image, mask.replace_array(is_shown), channel_names)
    rows = _render_rows(renderer, views, [layers])
    (slices,) = _render_rows(renderer, stack, [layers])
    return CaseImages(rows, build_legend(labels), bool(island), bool(reference), slices)


def _render_rows(
    renderer: PanelRenderer, views: Sequence[SliceView], rows: Sequence[Sequence[ContourLayer]]
) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(renderer.render_panel(view, layers) for view in views) for layers in rows)


def _orient_mask(mask: Scan) -> Scan:
    return mask.to_orientation(DISPLAY_ORIENTATION)


def _get_classes(mask: Scan, labels: Labels) -> Scan:
    """Return class indices in display orientation. All instances have class 1."""
    array: Array = (mask.array > 0).view(np.uint8) if labels.instances else mask.array
    return _orient_mask(mask.replace_array(array))


def _make_layer(mask: Scan, labels: Labels) -> ContourLayer:
    if labels.instances:
        return ContourLayer(_orient_mask(mask), {1: _COLOURS[0]}, _get_classes(mask, labels))
    # A class of nested regions has the colour of the innermost one.
    outermost_first = sorted(enumerate(labels.structures), key=lambda item: -len(item[1].members))
    colours = {
        class_index: _get_structure_colour(index)
        for index, structure in outermost_first
        for class_index in labels.get_class_indices(structure)
    }
    return ContourLayer(_orient_mask(mask), colours)


def _make_match_layers(prediction: Scan, reference: Scan) -> list[ContourLayer]:
    """Outline each predicted and each missed object in the colour of its match category."""
    matches = classify_object_matches(prediction.array, reference.array)
    categories = _orient_mask(prediction.replace_array(matches))
    colours = dict(enumerate(_CATEGORY_COLOURS.values(), 1))
    missed = 1 + MATCH_CATEGORIES.index("missed")
    return [
        ContourLayer(_orient_mask(reference), {missed: colours[missed]}, categories),
        ContourLayer(_orient_mask(prediction), colours, categories),
    ]


def _get_structure_colour(index: int) -> str:
    if index < len(_COLOURS):
        return _COLOURS[index]
    hue = (0.44 + (index - len(_COLOURS)) * _GOLDEN_RATIO_FRACTION) % 1
    levels = colorsys.hls_to_rgb(hue, (0.55, 0.8, 0.4)[index % 3], 1)
    return "#" + "".join(f"{round(255 * level):02x}" for level in levels)
