"""`siteadapt score`"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from siteadapt.adaptation.evaluation.measure import CaseScorer
from siteadapt.adaptation.evaluation.predictions import (
    PredictionSet,
    find_prediction_sets,
    match_references,
)
from siteadapt.adaptation.evaluation.references import find_references, has_image
from siteadapt.adaptation.evaluation.results import Evaluation
from siteadapt.adaptation.evaluation.run import (
    EvaluationOptions,
    EvaluationRun,
    list_labelled_cases,
    open_evaluation_run,
)
from siteadapt.adaptation.reports.formatting import format_count
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.checksums import hash_inputs, read_dataset_signatures
from siteadapt.planner.data.discovery import Data, find_cases
from siteadapt.planner.data.loading import load_case, load_label
from siteadapt.planner.data.matching import describe_matching
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.data.task_inference import set_task
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.runtime.errors import InputError, collect_problems, raise_problems
from siteadapt.planner.runtime.progress import track_progress

_MAX_RENDERED_CASES_PER_SITE = 10
_UNKNOWN_ROLES_NOTE = (
    "Mask files do not record their model's training scans, so every case counts as unseen."
)


def score(
    predictions: Sequence[str | Path] | str | Path,
    labels: Data,
    out: str | Path,
    *,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    rater: str | None = None,
    task: str | None = None,
    accept_predictions: bool = False,
    tolerance: float = 2.0,
    figures: bool = True,
) -> Evaluation:
    """Score masks from any tool, and write tables, figures and report.html to `out`.

    `predictions` is a directory of masks, a list of one model's mask files, or a list of
    directories to compare. `labels` is a directory or list of label files, or labelled data in any
    form. A missing or unreadable prediction is scored as an empty one, and raises InputError once
    the files are written. Without `task`, it is inferred from the files. siteadapt's own unedited
    masks are references only if `labels` names them directly, or with `accept_predictions`.
    `tolerance` is that of the metric `nsd`.
    """
    options = EvaluationOptions(tolerance, figures)
    selection = Selection.from_options(series, structures, rater)
    dataset = set_task(find_references(labels, selection), task)
    dataset = find_cases(dataset, accept_predictions=accept_predictions)
    if not list_labelled_cases(dataset):
        raise InputError(
            dataset.root,
            "has no labels to score against",
            "Put them in labels/ beside images/, or in a manifest's label column",
        )
    prediction_sets = find_prediction_sets(predictions, dataset)
    dataset = match_references(dataset, prediction_sets.values())
    scored_labels, cases = dataset.labels, list_labelled_cases(dataset)
    assert scored_labels is not None
    models = [prediction_set.match_to(dataset) for prediction_set in prediction_sets.values()]

    names = tuple(prediction_sets)
    hashes = [hash_inputs(model.get_paths(case)) for model in models for case in cases]
    request = {
        "predictions": [names, *hashes],
        "data": read_dataset_signatures(dataset, with_labels=True),
        **describe_matching(dataset, *(model.masks for model in models)),
    }
    # With many cases, scoring the report's examples twice is faster than rendering every case.
    is_small = len(cases) <= _MAX_RENDERED_CASES_PER_SITE * len(dataset.sites)
    with open_evaluation_run(
        Path(out), "score", request, dataset, scored_labels, names, options
    ) as run:
        for case in track_progress(cases, "Scoring"):
            if not run.restore_case(case):
                with collect_problems(run.problems):
                    run.save_case(_score_case(case, models, run), with_images=is_small)
        evaluation = run.write_tables(
            roles=[dict.fromkeys(cases, "unseen") for _ in models],
            notes=[_UNKNOWN_ROLES_NOTE, *_describe_predicted_references(dataset)],
            warnings=[warning for model in models for warning in model.masks.warnings],
        )
        for case in run.list_unrendered_examples(evaluation):
            run.save_case(_score_case(case, models, run))
        run.write_report(evaluation)
    return evaluation


def _score_case(case: Case, models: Sequence[PredictionSet], run: EvaluationRun) -> CaseScorer:
    scorer = run.create_scorer(case, *_load_reference(case))
    for model in models:
        try:
            scorer.add_prediction(model.read_mask(case, scorer.label))
        except InputError as error:
            scorer.add_failure(error.problems)
    return scorer


def _describe_predicted_references(dataset: Dataset) -> Iterator[str]:
    mask_count = 0
    for case in dataset.cases:
        if case.label and case.accepts_predictions:
            with suppress(InputError):  # reported when the case is scored
                mask_count += load_label(case).is_unedited_output
    if mask_count:
        cases = format_count(mask_count, "case")
        yield (
            f"The reference is siteadapt's own unedited prediction in {cases}, "
            "whose scores therefore measure agreement with a model, not accuracy."
        )


def _load_reference(case: Case) -> tuple[Scan, Scan | None, str | None]:
    """Return the label, and the image with its content hash if there is one."""
    if not has_image(case):
        raise_problems(case.problems + case.label_problems)
        return load_label(case), None, None
    loaded = load_case(case, with_label=True)
    assert loaded.label is not None  # only labelled cases are scored
    return loaded.label, loaded.image, loaded.content_hash
