"""`check`: validate a data set, and list all of its problems."""

from collections.abc import Sequence
from pathlib import Path

from siteadapt.planner.data.case import Dataset
from siteadapt.planner.data.discovery import Data, find_cases
from siteadapt.planner.data.inspection import (
    DatasetInspection,
    add_training_checks,
    inspect_dataset,
)
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.task_inference import set_task
from siteadapt.planner.runtime.errors import InputError


def check(
    data: Data,
    *,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    rater: str | None = None,
    task: str | None = None,
    accept_predictions: bool = False,
) -> DatasetInspection[None]:
    """Read every image and label of `data`. Problems are returned, not raised."""
    selection = Selection.from_options(series, structures, rater)
    try:
        dataset = set_task(find_cases(data, None, accept_predictions, selection), task)
    except InputError as error:
        return DatasetInspection(Dataset(Path(), ()), (), (), None, error.problems, ())
    inspection: DatasetInspection[None] = inspect_dataset(dataset, "optional")
    return add_training_checks(inspection)
