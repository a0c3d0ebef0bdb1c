"""`suggest`: select scans to label, for training or for an audit."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from siteadapt.adaptation.evaluation.roles import RoleFinder
from siteadapt.adaptation.evaluation.summary import group_by
from siteadapt.adaptation.quality.assessment import Assessment
from siteadapt.adaptation.quality.assessor import assess_case
from siteadapt.adaptation.quality.audit import MIN_AUDIT_SIZE, select_audit_cases
from siteadapt.adaptation.quality.sites import find_positive_indices
from siteadapt.adaptation.quality.suggestion import select_cases_to_label
from siteadapt.adaptation.reports.formatting import format_name_list
from siteadapt.adaptation.review.decisions import ACCEPTED, TO_CORRECT, read_decisions
from siteadapt.commands.predict_outputs import write_model_mask
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.checksums import read_dataset_signatures
from siteadapt.planner.data.discovery import DataSource, find_cases
from siteadapt.planner.data.inspection import inspect_dataset
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.data.manifest import write_manifest
from siteadapt.planner.data.mask_labels import write_mask_labels
from siteadapt.planner.data.matching import describe_matching
from siteadapt.planner.data.output_paths import build_output_paths
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.io.writing import list_mask_paths
from siteadapt.planner.model.matching import match_to_model
from siteadapt.planner.model.model import Model
from siteadapt.planner.model.storage import compute_model_digest, load_model
from siteadapt.planner.model.subject_record import identify_case, read_subject_record
from siteadapt.planner.runtime.case_store import CaseResultStore
from siteadapt.planner.runtime.errors import InputError, Problem, collect_problems, raise_problems
from siteadapt.planner.runtime.hashing import compute_digest
from siteadapt.planner.runtime.progress import track_progress
from siteadapt.planner.runtime.workspace import (
    Workspace,
    check_output_conflicts,
    lock_output_directory,
)
from siteadapt.planner.tasks.task import get_task_type

log = logging.getLogger(__name__)

COMMAND = "suggest"
DRAFTS_DIRECTORY, CORRECTED_LABELS_DIRECTORY, MANIFEST_FILENAME = "drafts", "labels", "manifest.csv"
_NEXT_STEPS_MESSAGE = (
    f"Correct each mask in {DRAFTS_DIRECTORY}/ and save it under the same name in "
    f"{CORRECTED_LABELS_DIRECTORY}/. "
    f"Then give adapt the {MANIFEST_FILENAME} as its target, with --use-labels. "
    "A mask that you saved unchanged also needs --accept-predictions."
)
_AUDIT_MESSAGE = (
    "Label exactly these scans, without looking at the model's masks, and do not train on them. "
    "`siteadapt evaluate` then corrects the site's estimated Dice."
)


def suggest(
    model: str | Path,
    target: DataSource,
    n: int = 3,
    *,
    out: str | Path | None = None,
    audit: int | None = None,
    sites: Sequence[str] | None = None,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    device: str = "auto",
) -> tuple[Case, ...]:
    """Return `n` cases to label, the lowest estimated quality first. No label is opened.

    `out` gets the model's masks of them as drafts, and a manifest for `adapt` that lists the paths
    of the corrected labels. `target` may be the file that review.html saves.
    With `audit`, that many random cases of each site are returned instead, for `evaluate`.
    """
    if n < 1:
        raise InputError("-n", f"is {n}", "Give a positive integer")
    if audit is not None and audit < MIN_AUDIT_SIZE:
        raise InputError("--audit", f"is {audit}", f"Give at least {MIN_AUDIT_SIZE}, better 5")
    loaded_model = load_model(model)
    selection = Selection.from_options(series, structures)
    dataset = match_to_model(find_cases(target, sites, selection=selection), loaded_model)
    if out is not None:
        check_output_conflicts(Path(out), COMMAND)
    untrained, candidates, training_cases = _find_candidates(dataset, loaded_model, Path(model))
    if audit:
        return _prepare_audit(untrained, audit, dataset, out)
    decisions = read_decisions(target, dataset)
    accepted = [case for case, decision in decisions.items() if decision == ACCEPTED]
    rejected = {case for case, decision in decisions.items() if decision == TO_CORRECT}
    candidates = [case for case in candidates if decisions.get(case) != ACCEPTED]
    unlabelled_names = [case.name for case in training_cases if not case.label]
    if out is not None and unlabelled_names:
        log.warning(
            "The model was trained on %s, but the new manifest will lack those labels. To keep "
            "them, give the earlier round's %s as the target.",
            format_name_list(unlabelled_names),
            MANIFEST_FILENAME,
        )
    if len(candidates) < n:
        condition = "was not trained on" + (" and that are not accepted" if accepted else "")
        cause = f"has {len(candidates)} scans that the model {condition}, and -n is {n}"
        raise InputError(dataset.root, cause, "Give more scans, or lower -n")

    predictor = Predictor([loaded_model], device)
    if out is None:
        selected = _select_cases(candidates, n, loaded_model, predictor, rejected, store=None)
    else:
        request = {
            "model": compute_model_digest(model),
            "data": read_dataset_signatures(dataset, False),
            "-n": n,
            **describe_matching(dataset),
        }
        if decisions:
            request["review decisions"] = [decisions.get(case) for case in dataset.cases]
        with lock_output_directory(Path(out), COMMAND, request) as workspace:
            store = CaseResultStore(workspace.scratch_directory, Assessment)
            selected = _select_cases(candidates, n, loaded_model, predictor, rejected, store)
            # Any other label may belong to the user's test set, which `adapt` must not train on.
            labels = {c: c.label.absolute() for c in (*training_cases, *accepted) if c.label}
            labels |= _write_drafts(selected, dataset, predictor, workspace.directory)
            _write_manifest(workspace, dataset, labels, set(accepted))
    if len(dataset.sites) > 1:
        log.info("Their sites, in order: %s.", ", ".join(case.site for case in selected))
    log.info("%s", _NEXT_STEPS_MESSAGE if out else "With --out DIR, they also get draft masks.")
    return tuple(selected)


def _prepare_audit(
    cases: Sequence[Case], count: int, dataset: Dataset, out: str | Path | None
) -> tuple[Case, ...]:
    """Return `count` random cases of each site, and write a manifest with their label paths."""
    sites = group_by(cases, lambda case: case.site)
    if max(map(len, sites.values()), default=0) <= count:
        cause = f"has no site with more than {count} scans that the model was not trained on"
        raise InputError(dataset.root, cause, "Label them all and run evaluate, or lower --audit")
    selected = [case for group in sites.values() for case in select_audit_cases(group, count)]
    if out is not None:
        request = {"data": read_dataset_signatures(dataset, False), "--audit": count}
        with lock_output_directory(Path(out), COMMAND, request) as workspace:
            paths = build_output_paths(dataset, workspace.directory / CORRECTED_LABELS_DIRECTORY)
            for case in selected:
                paths[case].parent.mkdir(parents=True, exist_ok=True)
            _write_manifest(workspace, dataset, {case: paths[case] for case in selected})
        log.info(
            "Save each label under the path in %s, and give that file to evaluate as --data.",
            Path(out, MANIFEST_FILENAME),
        )
    elif any(case.label for case in set(cases) - set(selected)):
        log.warning("Other scans have labels already. Pass --out for a manifest without those.")
    if len(sites) > 1:
        log.info("Their sites, in order: %s.", ", ".join(case.site for case in selected))
    log.info("%s", _AUDIT_MESSAGE)
    return tuple(selected)


def _write_manifest(
    workspace: Workspace,
    dataset: Dataset,
    labels: Mapping[Case, Path],
    accepted: Collection[Case] = (),
) -> None:
    cases = [
        replace(
            case,
            label=labels.get(case),
            accepts_predictions=case.accepts_predictions or case in accepted,
        )
        for case in dataset.cases
    ]
    workspace.write_output(
        workspace.directory / MANIFEST_FILENAME, lambda path: write_manifest(path, cases)
    )


def _find_candidates(
    dataset: Dataset, model: Model, model_directory: Path
) -> tuple[list[Case], list[Case], list[Case]]:
    """Return the cases that may be audited, that may be suggested, and that trained the model.

    The first two lack the role "trained" in `evaluate`. No held-out case or duplicate is suggested.
    """
    finder = RoleFinder(model, read_subject_record(model_directory))
    inspection = inspect_dataset(dataset, "unread", lambda scan: finder.add_case(scan.case, scan))
    raise_problems(inspection.problems)
    for warning in inspection.warnings:
        log.warning("%s", warning)
    records = inspection.records
    roles = finder.assign_roles({record.case: identify_case(record.case) for record in records})
    cases_by_hash: dict[str, Case] = {}
    for record in records:
        cases_by_hash.setdefault(record.content_hash, record.case)
    candidates = [c for c in cases_by_hash.values() if roles[c] != "trained" and not c.held_out]
    # A near-copy's label is not known to be training data, so it stays out of the manifest.
    trained = [r.case for r in records if model.get_scan_role(r.content_hash) == "trained"]
    return [case for case, role in roles.items() if role != "trained"], candidates, trained


def _select_cases(
    cases: Sequence[Case],
    count: int,
    model: Model,
    predictor: Predictor,
    rejected: Collection[Case],
    store: CaseResultStore[Assessment] | None,
) -> list[Case]:
    """Assess each case, unless `store` has its assessment, and select `count` of them."""
    assessments: dict[Case, Assessment] = {}
    problems: list[Problem] = []
    for case in track_progress(cases, "Estimating quality"):
        with collect_problems(problems):
            key = compute_digest([case.site, case.name])
            assessment = store.load(key) if store else None
            if assessment is None:
                assessment = assess_case(case, model, predictor)
                if store:
                    store.save(key, assessment)
            assessments[case] = assessment
    raise_problems(problems)
    positive_indices = find_positive_indices(list(assessments.values()), model)
    if len(positive_indices) >= count:
        kept = {cases[index] for index in positive_indices} | set(rejected)
        assessments = {case: item for case, item in assessments.items() if case in kept}
    return select_cases_to_label(assessments, count, rejected)


def _write_drafts(
    cases: Sequence[Case], dataset: Dataset, predictor: Predictor, output_directory: Path
) -> dict[Case, Path]:
    """Write the draft masks, and return the paths of their corrections.

    Those are in another directory, so that an unreviewed draft is never read as a label.
    """
    drafts_directory = output_directory / DRAFTS_DIRECTORY
    draft_paths = build_output_paths(dataset, drafts_directory)
    write_mask_labels(output_directory, [draft_paths[case] for case in cases], predictor.labels)
    has_instance_ids = get_task_type(predictor.labels).has_instance_ids
    label_paths = {}
    for case in cases:
        mask_files = list_mask_paths(draft_paths[case], has_instance_ids)
        draft = next((path for path in mask_files if path.exists()), None)
        if draft is None:
            image, like = load_case(case, with_label=False).image, case.images[0]
            mask = predictor.predict_mask(image, str(like))
            draft = write_model_mask(mask, like, draft_paths[case], predictor.labels)
        relative_path = draft.relative_to(drafts_directory)
        label_paths[case] = output_directory / CORRECTED_LABELS_DIRECTORY / relative_path
        label_paths[case].parent.mkdir(parents=True, exist_ok=True)
    return label_paths
