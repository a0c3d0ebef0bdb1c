"""Content hashes of a result's inputs, so that it is reused only if they are unchanged."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.io.reading import list_input_files
from siteadapt.planner.runtime.hashing import compute_checksum, compute_digest


def hash_input(path: Path) -> str:
    """Return a hash of the content of every file that reading `path` depends on."""
    return compute_digest([_try_compute_checksum(file) for file in list_input_files(path)])


def hash_inputs(paths: Iterable[Path]) -> list[str]:
    return [hash_input(path) for path in paths]


def read_dataset_signatures(dataset: Dataset, with_labels: bool) -> list[str]:
    """Return a hash for each case: of its files, and of what a manifest or dataset.json states."""
    hash_cached = cache(hash_input)  # a label without an image is also in `images`

    def hash_case(case: Case) -> str:
        parts: list[object] = [case.site, case.name, case.subject, case.held_out]
        parts += [case.channel_names, case.channel_order, list(map(hash_cached, case.images))]
        if with_labels and case.label:
            label_hash = None if case.label_parts else hash_cached(case.label)
            parts += [label_hash, case.declared_labels, case.value_map]
            parts += [case.unannotated_structures, case.accepts_predictions]
            parts += [
                (hash_cached(p.path), p.structure, p.rater, p.values) for p in case.label_parts
            ]
            parts += [*case.structures, *(case.segment_values or ())]
        if series := dataset.selection.series:
            parts.append(series.pattern)
        return compute_digest(parts)

    return [hash_case(case) for case in dataset.cases]


def _try_compute_checksum(path: Path) -> str | None:
    """Return None for an absent sidecar, or for a file whose error the reader will report."""
    try:
        return compute_checksum(path) if path.is_file() else None
    except OSError:
        return None
