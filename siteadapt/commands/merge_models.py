"""`merge-models`: average the weights of models that were adapted from one parent."""

import logging
from collections.abc import Sequence
from pathlib import Path

from siteadapt.planner.model.annotations import Annotations
from siteadapt.planner.model.history import MERGE_COMMAND
from siteadapt.planner.model.merging import average_models, check_common_parent
from siteadapt.planner.model.model import Model
from siteadapt.planner.model.storage import (
    compute_model_digest,
    has_saved_model,
    load_model,
    save_model,
)
from siteadapt.planner.model.subject_record import write_subject_record
from siteadapt.planner.runtime.errors import InputError, Problem, collect_problems, raise_problems
from siteadapt.planner.runtime.workspace import lock_output_directory

log = logging.getLogger(__name__)


def merge_models(models: Sequence[str | Path], out: str | Path, *, note: str | None = None) -> Path:
    """Average `models`, which `adapt` made from one model, and return the new directory `out`.

    The order of `models` does not matter. No scan is read, so the result has no verdict.
    """
    paths = [Path(models)] if isinstance(models, str | Path) else list(map(Path, models))
    out = Path(out)
    if len(paths) < 2:
        cause = f"needs at least 2 models, and got {len(paths)}"
        raise InputError(MERGE_COMMAND, cause, "Give the model that each site adapted")
    for path in paths:
        if out.resolve().is_relative_to(path.resolve()):
            raise InputError(out, f"would change the model {path}", "Choose another --out")
    paths_by_checksum = _check_models(paths)
    checksums = sorted(paths_by_checksum)
    with lock_output_directory(out, MERGE_COMMAND, {"models": checksums}):
        if has_saved_model(out):
            log.info("%s is finished already, and stays as it is.", out)
        else:
            ordered_paths = map(paths_by_checksum.__getitem__, checksums)
            loaded = ((str(path), load_model(path)) for path in ordered_paths)
            save_model(average_models(loaded, checksums), out)
            log.info(
                "Averaged %d models. The result has no verdict: check it at each site, with "
                "`predict --quality` or `evaluate`.",
                len(paths),
            )
        Annotations(note).write_to_model(out)
    write_subject_record(out, (), *paths)
    return out


def _check_models(paths: Sequence[Path]) -> dict[str, Path]:
    """Return `paths` by checksum, or raise for each that is damaged, repeated or unrelated."""
    problems: list[Problem] = []
    paths_by_checksum: dict[str, Path] = {}
    models: dict[str, Model] = {}
    for path in paths:
        with collect_problems(problems):
            checksum = compute_model_digest(path)
            if other := paths_by_checksum.get(checksum):
                cause = "is given twice" if other == path else f"is the same model as {other}"
                raise InputError(path, cause, "Give each model once")
            models[str(path)] = load_model(path, with_weights=False)
            paths_by_checksum[checksum] = path
    with collect_problems(problems):
        check_common_parent(models)
    raise_problems(problems)
    return paths_by_checksum
