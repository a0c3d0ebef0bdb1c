"""nnU-Net's dataset.json and dataset_fingerprint.json."""

from dataclasses import fields
from pathlib import Path

import numpy as np

from siteadapt.planner.data.dataset_json import parse_channel_names, parse_declared_labels
from siteadapt.planner.interop.nnunet.documents import (
    Document,
    explain_parse_errors,
    get_intensity_properties,
    read_document,
)
from siteadapt.planner.planning.fingerprint import (
    DatasetContents,
    Fingerprint,
    ForegroundIntensities,
)

DATASET_FILE, FINGERPRINT_FILE = "dataset.json", "dataset_fingerprint.json"


def read_contents(directory: Path) -> DatasetContents:
    path = directory / DATASET_FILE
    document = read_document(path)
    with explain_parse_errors(path):
        channels, labels = parse_channel_names(document), parse_declared_labels(document, path)
        if not channels or not labels:
            raise KeyError("labels" if channels else "channel_names")
        return DatasetContents(channels, labels, int(document.get("numTraining", 0)))


def read_fingerprint(directory: Path) -> tuple[Fingerprint, DatasetContents]:
    """Read the inputs of planning from `directory`, which needs no scans."""
    contents = read_contents(directory)
    with explain_parse_errors(directory / DATASET_FILE):
        if contents.cases < 1:
            raise ValueError(f"numTraining is {contents.cases}; it must be at least 1")
    path = directory / FINGERPRINT_FILE
    document = read_document(path)
    with explain_parse_errors(path):
        spacings, shapes = (
            _parse_case_vectors(document, key) for key in ("spacings", "shapes_after_crop")
        )
        if len(spacings) != len(shapes):
            raise ValueError(
                f"spacings has {len(spacings)} entries, but shapes_after_crop has {len(shapes)}"
            )
        statistics = get_intensity_properties(document)
        return Fingerprint(
            spacings=spacings,
            shapes=tuple(tuple(map(round, shape)) for shape in shapes),
            relative_size=float(document["median_relative_size_after_cropping"]),
            intensities=tuple(
                ForegroundIntensities(
                    *(
                        float(statistics[str(channel)][field.name])
                        for field in fields(ForegroundIntensities)
                    )
                )
                for channel in range(len(contents.channel_names))
            ),
        ), contents


def describe_contents(contents: DatasetContents, file_suffix: str) -> Document:
    """Return a dataset.json. Plain classes need consecutive values."""
    labels = contents.labels
    entries: Document = {"background": 0}
    for structure in labels.structures:
        name = structure.name
        while name in entries or name == "ignore":
            name += "_"
        members = list(structure.members)
        # nnU-Net recognises a region by a list of at least two values.
        region = members if len(members) > 1 else members * 2
        entries[name] = region if labels.regions else structure.value
    if labels.ignore is not None:
        entries["ignore"] = max(max(structure.members) for structure in labels.structures) + 1
    document = {
        "channel_names": {str(index): name for index, name in enumerate(contents.channel_names)},
        "labels": entries,
        "numTraining": contents.cases,
        "file_ending": file_suffix,
    }
    if labels.regions:
        document["regions_class_order"] = [structure.value for structure in labels.structures]
    return document


def _parse_case_vectors(document: Document, key: str) -> tuple[tuple[float, ...], ...]:
    values = np.array(document[key], float)
    if values.shape[1:] != (3,) or not np.all(np.isfinite(values) & (values > 0)):
        raise ValueError(f"{key} needs three positive numbers for each case")
    return tuple(map(tuple, values.tolist()))
