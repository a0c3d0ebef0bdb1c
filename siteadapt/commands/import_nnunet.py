"""`import-nnunet`: convert a trained nnU-Net to a model directory."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from siteadapt.commands.predict_masks import select_segments
from siteadapt.planner.data.discovery import Data, find_cases
from siteadapt.planner.data.records import CaseRecord
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.interop.nnunet.importing import read_results
from siteadapt.planner.interop.nnunet.subset import keep_structures
from siteadapt.planner.model.annotations import Annotations
from siteadapt.planner.model.history import get_utc_date
from siteadapt.planner.model.matching import match_to_model
from siteadapt.planner.model.model import Model
from siteadapt.planner.model.storage import has_saved_model, save_model
from siteadapt.planner.model.subject_record import write_subject_record
from siteadapt.planner.planning.plan import ReferenceFrame
from siteadapt.planner.planning.source import analyse_dataset
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.workspace import lock_output_directory

log = logging.getLogger(__name__)


def import_nnunet(
    folder: str | Path,
    out: str | Path,
    *,
    source: Data | None = None,
    orientation: str | None = None,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    rater: str | None = None,
    note: str | None = None,
) -> Path:
    """Import the nnU-Net v2 results directory `folder` as the model `out`, and return that path.

    With `source`, the labelled scans that it was trained on, the model records their orientation
    and recognises them in an evaluation. Without it, scans are taken as they are stored, unless
    `orientation` gives the axis codes of the training files, such as "RAS". With `structures`,
    the model segments only those, and the others count as background.
    """
    out = Path(out)
    model = read_results(Path(folder))
    if orientation:
        model = _set_orientation(model, orientation)
    selection = Selection.from_options(series, structures, rater)
    kept = select_segments(model.labels, selection.structures)
    model = keep_structures(model, [segment.index for segment in kept])
    records: tuple[CaseRecord, ...] = ()
    if source is not None:
        model, records = _attach_source_data(model, source, selection)
    elif model.members[0].plan.preprocessing.orientation is None:
        log.info(
            "nnU-Net records no orientation, so scans will be taken as they are stored. "
            "With --source or --orientation they are reoriented to match the training scans."
        )
    request = {
        "weights": model.members[0].compute_digest(),
        "settings": [model.channels, model.labels, model.keep_largest, model.history, model.source],
    }
    with lock_output_directory(out, "import-nnunet", request):
        if not has_saved_model(out):
            event = replace(model.history[0], date=get_utc_date())
            save_model(replace(model, history=(event,)), out)
        Annotations(note).write_to_model(out)
    if records:
        write_subject_record(out, records)
    return out


def _set_orientation(model: Model, axis_codes: str) -> Model:
    """Return `model` for training files with `axis_codes`, which are in NIfTI's axis order."""
    try:
        frame = ReferenceFrame((0, 0, 0), None, axis_codes.upper()[::-1])
    except ValidationError:
        remedy = "Give three axis codes as nibabel.aff2axcodes does, such as RAS or LPS"
        raise InputError("--orientation", f"is {axis_codes!r}", remedy) from None
    return replace(model, members=tuple(m.fill_orientation(frame) for m in model.members))


def _attach_source_data(
    model: Model, data: Data, selection: Selection
) -> tuple[Model, tuple[CaseRecord, ...]]:
    dataset = find_cases(data, selection=selection)
    source = analyse_dataset(match_to_model(dataset, model, labels=model.labels))
    model = model.attach_source(source)
    records, labels = source.inspection.records, model.labels
    values = {value for record in records for value in record.label_values}
    missing = [item.name for item in labels.structures if values.isdisjoint(item.members)]
    # A declared structure may happen to be absent; without a declaration, its values must occur.
    is_declared = any(record.case.declared_labels for record in records)
    if missing and len(labels.values) > 2 and not is_declared:
        raise InputError(
            source.inspection.dataset.root,
            f"has other labels than the model: it lacks {', '.join(sorted(missing))}",
            "Give the data set that the model was trained on, or leave out --source",
        )
    trained = source.get_content_hashes(range(source.contents.cases))
    (event,) = model.history
    event = replace(event, details={**source.storage_details, **event.details}, trained=trained)
    return replace(model, history=(event,)), records
