"""`monitor-drift`: test each site's new scans against its earlier ones."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from siteadapt.adaptation.evaluation.roles import RoleFinder
from siteadapt.adaptation.monitoring.history import (
    HISTORY_NAME,
    History,
    SiteHistory,
    read_history,
    write_history,
)
from siteadapt.adaptation.monitoring.intake import BatchCollector
from siteadapt.adaptation.monitoring.measurement import Measurement, ScanMeasurer
from siteadapt.adaptation.monitoring.page import PAGE_NAME, write_drift_page
from siteadapt.adaptation.monitoring.site_names import resolve_sites
from siteadapt.adaptation.monitoring.status import (
    STATUS_NAME,
    DriftStatus,
    SiteStatus,
    write_status,
)
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.checksums import hash_inputs
from siteadapt.planner.data.discovery import DataSource, find_cases
from siteadapt.planner.data.filenames import casefold_name
from siteadapt.planner.data.loading import LoadedCase
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.model.matching import match_to_model
from siteadapt.planner.model.model import Model
from siteadapt.planner.model.storage import compute_model_digest, load_model
from siteadapt.planner.model.subject_record import read_subject_record
from siteadapt.planner.runtime.atomic import PARTIAL_PREFIX, explain_write_errors
from siteadapt.planner.runtime.case_store import CaseResultStore
from siteadapt.planner.runtime.device import Device, explain_memory_errors, find_device
from siteadapt.planner.runtime.errors import InputError, collect_problems, raise_problems
from siteadapt.planner.runtime.hashing import compute_digest
from siteadapt.planner.runtime.progress import track_progress
from siteadapt.planner.runtime.workspace import STATE_DIRECTORY, Workspace

log = logging.getLogger(__name__)


def monitor_drift(
    model: str | Path,
    data: DataSource,
    state: str | Path,
    *,
    as_site: str | None = None,
    accept_drift: bool = False,
    sites: Sequence[str] | None = None,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    device: str = "auto",
) -> DriftStatus:
    """Add the scans of `data` that `state` has not counted as one batch per site, and test it.

    A site's first batch is its baseline. `as_site` names the site of all of `data`. With
    `accept_drift`, the open alerts of its sites are closed, and their next new scans become the
    baseline. A scan that fails is not counted, and its error is raised at the end.
    """
    if as_site is not None and not as_site.strip():
        raise InputError("--as-site", "is empty", "Give the site's name")
    compute_device, loaded_model = find_device(device), load_model(model)
    selection = Selection.from_options(series, structures)
    dataset = find_cases(data, sites, selection=selection, with_labels=False)
    dataset = match_to_model(dataset, loaded_model)
    for warning in dataset.warnings:
        log.warning("%s", warning)
    file_hashes = {case: compute_digest(hash_inputs(case.images)) for case in dataset.cases}

    workspace = Workspace(Path(state), "monitor-drift")
    with _lock_state(workspace.directory):
        history = _open_history(workspace.directory, loaded_model, compute_model_digest(model))
        site_names = _name_sites(dataset, file_hashes, history, as_site)
        measure = _make_measure_function(
            loaded_model, Path(model), compute_device, workspace, history
        )
        known_sites, collectors = set(history.sites), {}
        for name in dict.fromkeys(site_names.values()):
            site = history.sites.setdefault(name, SiteHistory())
            if accept_drift:
                site.accept_drift()
            collectors[name] = BatchCollector(site, measure)

        problems, is_new = list(dataset.problems), []
        for case in track_progress(dataset.cases, "Measuring"):
            with (
                collect_problems(problems),
                explain_memory_errors(case.name, "Free memory, or crop the scan"),
            ):
                is_new.append(collectors[site_names[case.site]].add_case(case, file_hashes[case]))
        for name, collector in collectors.items():
            collector.commit_batch()
            if not history.sites[name].batches:
                del history.sites[name]
            elif known_sites and name not in known_sites:
                log.warning(
                    "%s is a new site, so its scans set a baseline and are not tested.", name
                )
        if not history.sites:
            raise_problems(problems)

        write_history(workspace.directory, history)  # the only write that changes the state
        workspace.clear_scratch()
        statuses = {name: SiteStatus.from_history(site) for name, site in history.sites.items()}
        write_status(workspace.directory, statuses, len(problems))
        write_drift_page(workspace.directory, history.sites)
    result = DriftStatus(statuses, sum(is_new), is_new.count(False), Path(state) / PAGE_NAME)
    raise_problems(problems, result if is_new or result.has_alert else None)
    return result


@contextmanager
def _lock_state(directory: Path) -> Iterator[None]:
    """Wait for other calls on `directory`, so that no scheduled batch is dropped."""
    if directory.exists() and not directory.is_dir():
        raise InputError(directory, "is a file, but must be a directory", "Choose another --state")
    lock = FileLock(directory / STATE_DIRECTORY / "monitor-drift.lock")
    with explain_write_errors(directory):
        (directory / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        try:
            acquired = lock.acquire(timeout=0)
        except Timeout:
            log.info("Waiting for another monitor-drift that is writing to %s.", directory)
            acquired = lock.acquire()
    with acquired:
        for name in (HISTORY_NAME, STATUS_NAME, PAGE_NAME):
            for path in directory.glob(f"{PARTIAL_PREFIX}*-{name}"):
                path.unlink()
        yield


def _open_history(directory: Path, model: Model, model_digest: str) -> History:
    """Return the stored history or a new one. Refuse one whose signals are not comparable."""
    uses_reference = bool(model.reference and model.reference.is_available())
    history = read_history(directory)
    if history is None:
        for path in (directory / STATUS_NAME, directory / PAGE_NAME):
            if path.exists():
                remedy = f"Restore {HISTORY_NAME}, or choose another --state"
                raise InputError(path, f"exists already, without {HISTORY_NAME}", remedy)
        return History(model_digest, uses_reference)
    if history.model_digest != model_digest:
        raise InputError(
            directory,
            "holds the baselines of another model, whose signals are not comparable",
            "Pass that model, or give this model a new --state",
        )
    if history.uses_reference != uses_reference:
        before, now = ("with", "not ") if history.uses_reference else ("without", "")
        raise InputError(
            directory,
            f"holds baselines that were measured {before} the pretrained encoder, which is "
            f"{now}available now",
            "Run `siteadapt download-encoder`, or check SITEADAPT_ENCODER"
            if history.uses_reference
            else "Set SITEADAPT_ENCODER=none to continue, or choose a new --state",
        )
    return history


def _name_sites(
    dataset: Dataset, file_hashes: dict[Case, str], history: History, as_site: str | None
) -> dict[str, str]:
    """Map each site of `dataset` to its name in `history`."""
    if as_site:
        key = casefold_name(as_site.strip())
        names = [name for name in history.sites if casefold_name(name) == key]
        name = as_site if as_site in names else next(iter(names), as_site.strip())
        return dict.fromkeys(dataset.sites, name)
    hashes_by_site: dict[str, set[str]] = {site: set() for site in dataset.sites}
    for case, file_hash in file_hashes.items():
        hashes_by_site[case.site].add(file_hash)
    monitored = {name: set(site.file_hashes) for name, site in history.sites.items()}
    return resolve_sites(dataset, hashes_by_site, monitored)


def _make_measure_function(
    model: Model, model_directory: Path, device: Device, workspace: Workspace, history: History
) -> Callable[[LoadedCase], Measurement]:
    """Return a function that measures a scan, or loads the result of an interrupted call."""
    store = CaseResultStore(workspace.scratch_directory, Measurement)
    get_measurer = cache(lambda: ScanMeasurer(model, Predictor([model], device)))
    role_finder = RoleFinder(model, read_subject_record(model_directory))

    def measure_case(loaded: LoadedCase) -> Measurement:
        case, image = loaded.case, loaded.image
        key = compute_digest(
            [history.model_digest, history.uses_reference, loaded.content_hash, image.spacing]
        )
        role_finder.add_case(case, loaded)
        is_unseen = role_finder.get_content_role(case) == "unseen"
        return store.load(key) or store.save(
            key, get_measurer().measure_scan(image, str(case.images[0]), is_unseen)
        )

    return measure_case
