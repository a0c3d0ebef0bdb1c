"""review.html: every mask, worst first, with controls that save the reviewer's decisions."""

import base64
import csv
import hashlib
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from markupsafe import Markup
from pydantic import TypeAdapter

from siteadapt.adaptation.quality.assessment import Assessment, Estimate
from siteadapt.adaptation.reports.overlays import CaseImages
from siteadapt.adaptation.reports.pages import write_page
from siteadapt.adaptation.review import decisions
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.manifest import write_manifest
from siteadapt.planner.runtime.case_store import CaseResultStore
from siteadapt.planner.runtime.csv_files import escape_cell, unescape_cell
from siteadapt.planner.runtime.workspace import Workspace

PAGE_NAME = "review.html"
_ITEMS_PATTERN = re.compile(r'<script type="application/json" id="items">([^<]*)</script>')
_MAX_STACK_SLICES_PER_PAGE = 2000
_MIN_STACK_SLICES = 5

_Row = dict[str, str]


@dataclass(frozen=True)
class ReviewEntry:
    """A mask to show. `key` identifies the mask together with its input.

    `label` is its file, if that can serve as a label. `model` is named where there are several.
    """

    key: str
    case: Case
    assessment: Assessment
    label: Path | None = None
    model: str = ""


@dataclass(frozen=True)
class ReviewItem:
    """A mask as the page stores it. `rows` are its case's rows of a manifest."""

    key: str
    site: str
    case: str
    model: str
    quality: float
    estimate: Estimate | None
    reasons: tuple[str, ...]
    images: CaseImages
    rows: tuple[_Row, ...]


_ITEMS_ADAPTER = TypeAdapter(list[ReviewItem])


class ReviewPage:
    """Collects the images of masks, and writes the page.

    Between runs, only the page holds them: users pass on the directory without it, and expect no
    image in the rest.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.path = workspace.directory / PAGE_NAME
        self._workspace = workspace
        self._image_directory = workspace.scratch_directory / "review"
        self._image_store = CaseResultStore(self._image_directory, CaseImages)

    def has_images(self, key: str) -> bool:
        return self._load_images(key) is not None

    def save_images(self, key: str, images: CaseImages) -> None:
        self._image_store.save(key, images)

    def write_entries(self, entries: Sequence[ReviewEntry]) -> list[ReviewItem]:
        """Write `entries` and the other cases of the earlier page, and return all, worst first."""
        current = {(entry.case.site, entry.case.name) for entry in entries}
        items = [
            replace(item, rows=item.rows if _has_images_on_disk(item.rows) else ())
            for item in self._earlier_items.values()
            if (item.site, item.case) not in current
        ]
        flagged_count = sum(entry.assessment.is_flagged for entry in entries)
        flagged_count += sum(bool(item.reasons) for item in items)
        slice_limit = max(_MIN_STACK_SLICES, _MAX_STACK_SLICES_PER_PAGE // max(flagged_count, 1))
        items = [replace(item, images=_thin_stack(item.images, slice_limit)) for item in items]
        rows = _build_manifest_rows(entries)
        for entry in entries:
            case, assessment = entry.case, entry.assessment
            if images := self._load_images(entry.key):
                items.append(
                    ReviewItem(
                        key=entry.key,
                        site=case.site,
                        case=case.name,
                        model=entry.model,
                        quality=assessment.quality,
                        estimate=assessment.estimates.get("dice"),
                        reasons=assessment.reasons,
                        images=_thin_stack(images, slice_limit),
                        rows=tuple(rows[escape_cell(case.site), escape_cell(case.name)]),
                    )
                )
        items.sort(key=lambda item: (item.quality, item.site, item.case, item.model))
        if items:
            self._workspace.write_output(self.path, partial(_write_items, items=items))
        shutil.rmtree(self._image_directory, ignore_errors=True)
        return items

    def _load_images(self, key: str) -> CaseImages | None:
        earlier = self._earlier_items.get(key)
        return self._image_store.load(key) or (earlier.images if earlier else None)

    @cached_property
    def _earlier_items(self) -> dict[str, ReviewItem]:
        try:
            match = _ITEMS_PATTERN.search(self.path.read_text(encoding="utf-8"))
            items = _ITEMS_ADAPTER.validate_python(json.loads(match[1])) if match else []
        except (OSError, ValueError):  # the images are rendered again
            return {}
        return {item.key: item for item in items}


def _has_images_on_disk(rows: Sequence[_Row]) -> bool:
    return all(Path(unescape_cell(row["image"])).exists() for row in rows)


def _thin_stack(images: CaseImages, limit: int) -> CaseImages:
    count = len(images.stack)
    indices = np.linspace(0, count - 1, min(count, limit)).round().astype(int)
    return replace(images, stack=tuple(images.stack[index] for index in indices))


def _build_manifest_rows(entries: Sequence[ReviewEntry]) -> dict[tuple[str, str], list[_Row]]:
    """Return the rows by their site and case cells. Paths are absolute, as a download may move."""
    cases = {
        entry.case: replace(
            entry.case, label=entry.label, label_parts=(), accepts_predictions=False
        )
        for entry in entries
    }
    rows = defaultdict(list)
    with TemporaryDirectory() as directory:
        write_manifest(path := Path(directory, "manifest.csv"), list(cases.values()))
        with path.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                rows[row["site"], row["case"]].append(row)
    return rows


def _write_items(path: Path, items: list[ReviewItem]) -> None:
    script = (
        files("siteadapt.adaptation.reports.templates").joinpath("review.js").read_text("utf-8")
    )
    write_page(
        path,
        "review.html.jinja",
        items=items,
        document=_ITEMS_ADAPTER.dump_python(items),
        has_labels=any(row["label"] for item in items for row in item.rows),
        decisions=decisions,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
