"""The volumes.csv of `predict`, which has rows for the masks of all runs into a directory."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from siteadapt.planner.data.case import Case
from siteadapt.planner.io.formats import get_stem
from siteadapt.planner.io.mask_segments import MaskSegment
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.planning.length_units import SpacingMetadata, convert_spacing
from siteadapt.planner.runtime.case_store import CaseResultStore
from siteadapt.planner.runtime.csv_files import unescape_cell, write_csv
from siteadapt.planner.runtime.hashing import compute_digest
from siteadapt.planner.runtime.workspace import Workspace

VOLUMES_NAME = "volumes.csv"
_COLUMNS = ("site", "case", "structure", "voxels", "volume_ml")
_CELL = re.compile(r'"((?:[^"]|"")*)"|([^,;\t\r\n]+)')  # whichever delimiter it was saved with


@dataclass(frozen=True)
class _Record:
    """One mask. Its case name is stored as a hash, so that hidden state names no case."""

    site: str
    name_hash: str
    voxel_counts: list[tuple[str, int]]
    voxel_ml: float | None


class VolumeTable:
    """Stores the volumes of each mask, and writes them as one table.

    `model_lengths` is the spacing of the training scans, which reveals a header in another unit.
    """

    def __init__(self, workspace: Workspace, model_lengths: SpacingMetadata) -> None:
        self._workspace, self._model_lengths = workspace, model_lengths
        self._directory = workspace.scratch_directory / "volumes"
        self._records = CaseResultStore(self._directory, _Record)

    def has_mask(self, key: str) -> bool:
        return self._records.load(key) is not None

    def record_mask(
        self, key: str, case: Case, mask: Scan, segments: Sequence[MaskSegment] | None
    ) -> None:
        """Store the volume of each segment, or with None the total of all instances."""
        counts = [("object", int(np.count_nonzero(mask.array)))]
        if segments is not None:
            totals = dict(zip(*np.unique_counts(mask.array[mask.array > 0]), strict=True))
            counts = [(s.name, int(sum(totals.get(v, 0) for v in s.values))) for s in segments]
        record = _Record(case.site, compute_digest(case.name), counts, self._get_voxel_ml(mask))
        self._records.save(key, record)

    def write_table(self, cases: Iterable[Case]) -> None:
        """Write the rows of each mask that is among `cases`, or still has a file or a row."""
        path = self._workspace.directory / VOLUMES_NAME
        names = {case.name for case in cases}
        names.update(get_stem(file) for p in ("*", "*/*") for file in path.parent.glob(p))
        if path.is_file():
            cells = _CELL.findall(path.read_text("utf-8", "replace"))
            names.update(unescape_cell(plain or text.replace('""', '"')) for text, plain in cells)
        names_by_hash = {compute_digest(name): name for name in names}
        rows = [
            (record.site, name, structure, count, _format_volume(count, record.voxel_ml))
            for file in sorted(self._directory.glob("[!.]*.json"))
            if (record := self._records.load(file.stem))
            and (name := names_by_hash.get(record.name_hash))
            for structure, count in record.voxel_counts
        ]
        if rows:
            rows.sort(key=lambda row: row[:2])
            self._workspace.write_output(path, lambda target: write_csv(target, _COLUMNS, rows))

    def _get_voxel_ml(self, mask: Scan) -> float | None:
        """Return None for a 2D image, or a spacing that is not stated or is in doubt."""
        lengths = SpacingMetadata.from_scan(mask)
        _, unit_factor = convert_spacing(lengths, self._model_lengths)
        if 1 in mask.shape or not lengths.spacing or unit_factor != 1:
            return None
        return abs(float(np.linalg.det(mask.affine))) / 1000  # right for a tilted gantry too


def _format_volume(voxel_count: int, voxel_ml: float | None) -> Decimal | None:
    """Keep seven significant digits: `write_csv` would round a cell nucleus to zero."""
    return None if voxel_ml is None else Decimal(f"{voxel_count * voxel_ml:.7g}")
