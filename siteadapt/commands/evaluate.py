"""`siteadapt evaluate`"""

from collections.abc import Sequence
from pathlib import Path

from siteadapt.adaptation.evaluation.estimates import QualityEstimator
from siteadapt.adaptation.evaluation.measure import CaseScorer
from siteadapt.adaptation.evaluation.methods import describe_model
from siteadapt.adaptation.evaluation.model_identity import ModelIdentity
from siteadapt.adaptation.evaluation.models import CaseReader, EvaluatedModel
from siteadapt.adaptation.evaluation.notes import describe_role_evidence
from siteadapt.adaptation.evaluation.references import check_references
from siteadapt.adaptation.evaluation.results import Evaluation
from siteadapt.adaptation.evaluation.roles import RoleFinder
from siteadapt.adaptation.evaluation.run import (
    EvaluationOptions,
    EvaluationRun,
    is_labelled,
    list_labelled_cases,
    open_evaluation_run,
)
from siteadapt.adaptation.reports.names import name_directories
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.checksums import read_dataset_signatures
from siteadapt.planner.data.discovery import DataSource, find_cases
from siteadapt.planner.data.matching import describe_matching
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.model.matching import (
    choose_common_labels,
    match_model_labels,
    match_to_model,
)
from siteadapt.planner.model.storage import compute_model_digest, load_model
from siteadapt.planner.model.subject_record import identify_case, read_subject_record
from siteadapt.planner.runtime.errors import InputError, collect_problems
from siteadapt.planner.runtime.progress import track_progress


def evaluate(
    models: Sequence[str | Path] | str | Path,
    data: DataSource,
    out: str | Path,
    *,
    sites: Sequence[str] | None = None,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    rater: str | None = None,
    accept_predictions: bool = False,
    tolerance: float = 2.0,
    figures: bool = True,
    device: str = "auto",
) -> Evaluation:
    """Score models side by side, and write tables, figures and report.html to `out`.

    Unlabelled cases get estimates, in estimates.csv. An unreadable case raises InputError once
    the others are written. `tolerance` is that of the metric `nsd`.
    """
    options = EvaluationOptions(tolerance, figures)
    directories = name_directories(models)
    loaded = {name: load_model(directory) for name, directory in directories.items()}
    model_labels = {name: model.labels for name, model in loaded.items()}
    label_matches = match_model_labels(model_labels, "Evaluate the two models one at a time")
    common_labels = choose_common_labels(list(model_labels.values()))
    selection = Selection.from_options(series, structures, rater)
    selected = find_cases(data, sites, accept_predictions, selection)
    first_model = next(iter(loaded.values()))
    dataset = check_references(match_to_model(selected, first_model, labels=common_labels))
    labels = dataset.labels or common_labels
    unlabelled = [case for case in dataset.cases if not is_labelled(case)]

    # A subject's scans at the sites that were not selected also determine its role.
    unfiltered = find_cases(data, selection=selection) if sites else selected
    selected_sites, subjects = set(dataset.sites), {case.subject for case in dataset.cases}
    other_cases = [case for case in unfiltered.cases if case.site not in selected_sites]
    related_cases = [case for case in other_cases if case.subject in subjects]

    matched = {name: match_to_model(selected, model) for name, model in loaded.items()}
    evaluated = [
        EvaluatedModel(
            name,
            model,
            Predictor([model], device),
            (_map_cases(unfiltered, match_to_model(unfiltered, model)) if related_cases else {})
            | _map_cases(dataset, matched[name]),
            label_matches[name].values,
            RoleFinder(model, read_subject_record(directories[name])),
        )
        for name, model in loaded.items()
    ]
    checksums = {name: compute_model_digest(path) for name, path in directories.items()}
    request = {
        "models": list(checksums.items()),
        "data": read_dataset_signatures(dataset, with_labels=True),
        **describe_matching(dataset, *matched.values()),
    }
    with open_evaluation_run(
        Path(out),
        "evaluate",
        request,
        dataset,
        labels,
        [*loaded],
        options,
        has_estimates=bool(unlabelled),
    ) as run:
        estimator = QualityEstimator(evaluated, unlabelled, labels, run.workspace)
        for case in track_progress(dataset.cases, "Scoring"):
            reader = CaseReader(case)
            if is_labelled(case) and not run.restore_case(case):
                with collect_problems(run.problems):
                    run.save_case(_score_case(reader, evaluated, run))
            for model in evaluated:
                model.recognise_scan(reader)
            if not is_labelled(case):
                estimator.assess_case(reader)
        for reader in map(CaseReader, track_progress(related_cases, "Recognising scans")):
            for model in evaluated:
                model.recognise_scan(reader)

        identities = {case: identify_case(case) for case in (*dataset.cases, *other_cases)}
        roles = [model.role_finder.assign_roles(identities) for model in evaluated]
        notes = [
            note
            for model in evaluated
            for note in describe_role_evidence(model.name, model.role_finder, set(dataset.cases))
        ]
        estimates = None
        if unlabelled:
            labelled = list_labelled_cases(dataset)
            estimates = estimator.summarise_cases(roles, labelled, run.get_case_dice)
        descriptions = [describe_model(f"The model {name}", loaded[name]) for name in loaded]
        evaluation = run.write_tables(
            roles,
            notes,
            estimates=estimates,
            model_descriptions=descriptions,
            model_identities={
                name: ModelIdentity.from_model(model, checksums[name])
                for name, model in loaded.items()
            },
        )
        for case in run.list_unrendered_examples(evaluation):
            run.save_case(_score_case(CaseReader(case), evaluated, run))
        run.write_report(evaluation)
    return evaluation


def _map_cases(dataset: Dataset, matched: Dataset) -> dict[Case, Case]:
    return dict(zip(dataset.cases, matched.cases, strict=True))


def _score_case(
    reader: CaseReader, models: Sequence[EvaluatedModel], run: EvaluationRun
) -> CaseScorer:
    loaded = reader.load_with_label()
    assert loaded.label is not None  # only labelled cases are scored
    scorer = run.create_scorer(reader.case, loaded.label, loaded.image, loaded.content_hash)
    for model in models:
        try:
            scorer.add_prediction(model.predict_mask(reader))
        except InputError as error:
            scorer.add_failure(error.problems)
    return scorer
