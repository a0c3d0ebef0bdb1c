"""The output directory of `evaluate` and `score`: stored case results, tables and the report."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from siteadapt.adaptation.evaluation.examples import ReportExample, choose_examples
from siteadapt.adaptation.evaluation.figures import render_figures
from siteadapt.adaptation.evaluation.measure import (
    CaseResult,
    CaseScorer,
    get_scorer_type,
    has_instance_ids,
)
from siteadapt.adaptation.evaluation.methods import describe_evaluation
from siteadapt.adaptation.evaluation.model_identity import ModelIdentity
from siteadapt.adaptation.evaluation.notes import (
    format_case_name,
    generate_case_notes,
)
from siteadapt.adaptation.evaluation.outputs import (
    ESTIMATES_FILE,
    REPORT_FILE,
    list_result_paths,
    write_report,
    write_result_files,
)
from siteadapt.adaptation.evaluation.results import (
    Evaluation,
    EvaluationSummary,
    QualityEstimates,
    summarise_rows,
)
from siteadapt.adaptation.evaluation.rows import EvaluationRow, make_row
from siteadapt.adaptation.evaluation.summary import (
    TRUE_NEGATIVE_SCORE,
)
from siteadapt.adaptation.quality.table import write_rows
from siteadapt.adaptation.reports.overlays import CaseImages
from siteadapt.adaptation.reports.plots import CaptionedFigure
from siteadapt.adaptation.review.page import PAGE_NAME
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.labels import Labels
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.metrics.surface import SURFACE_DICE_TOLERANCE
from siteadapt.planner.runtime.case_store import CaseResultStore
from siteadapt.planner.runtime.errors import InputError, Problem, raise_problems
from siteadapt.planner.runtime.text import escape_unprintable
from siteadapt.planner.runtime.workspace import Workspace, lock_output_directory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationOptions:
    """The options that `evaluate` and `score` share."""

    nsd_tolerance: float = SURFACE_DICE_TOLERANCE
    with_figures: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.nsd_tolerance < math.inf:
            remedy = "Give a distance above 0, in millimetres or for 2D images in pixels"
            raise InputError("--tolerance", f"is {self.nsd_tolerance}", remedy)


class EvaluationRun:
    """Collects the results of the labelled cases, and writes the outputs.

    Call `restore_case` or `save_case` for each case, then `write_tables`, then `write_report`.
    """

    def __init__(
        self,
        workspace: Workspace,
        dataset: Dataset,
        labels: Labels,
        model_names: Sequence[str],
        options: EvaluationOptions,
    ) -> None:
        self._options = options
        self.problems = [*dataset.problems, *dataset.label_problems]
        self.workspace, self._dataset, self._labels = workspace, dataset, labels
        self._model_names = tuple(model_names)
        self._indices = {case: index for index, case in enumerate(list_labelled_cases(dataset))}
        self._result_store = CaseResultStore(
            workspace.scratch_directory, CaseResult, ".result.json"
        )
        self._image_store = CaseResultStore(
            workspace.scratch_directory, CaseImages, ".pictures.json"
        )
        self._results: dict[Case, CaseResult] = {}
        self._estimates = QualityEstimates()
        self._figures: list[CaptionedFigure] = []
        self._is_scoring_finished = False
        self.reported_evaluation: Evaluation | None = None

    def create_scorer(
        self, case: Case, label: Scan, image: Scan | None, content_hash: str | None
    ) -> CaseScorer:
        scorer_type, tolerance = get_scorer_type(self._labels), self._options.nsd_tolerance
        return scorer_type(case, self._labels, label, image, content_hash, nsd_tolerance=tolerance)

    def restore_case(self, case: Case) -> bool:
        """Load the result of an earlier run, and return whether there was one."""
        if result := self._result_store.load(self._indices[case]):
            self._results[case] = result
        return result is not None

    def save_case(self, scorer: CaseScorer, *, with_images: bool = True) -> None:
        index, result = self._indices[scorer.case], scorer.get_result()
        self._results[scorer.case] = result
        if with_images:
            self._image_store.save(index, scorer.render_images())
        self.problems += result.problems
        if not result.problems:  # a failure may be transient, so the next run retries it
            self._result_store.save(index, result)

    def get_case_dice(self, case: Case) -> list[float] | None:
        """Return each model's Dice, which is 1 for a true negative, or None after a failure."""
        result = self._results.get(case)
        if result is None or result.problems:
            return None
        return [
            fmean(
                [
                    scores.overlap.dice
                    for scores in model.scores
                    if not (scores.overlap.is_empty or scores.name in case.unannotated_structures)
                ]
                or [TRUE_NEGATIVE_SCORE]
            )
            for model in result.models
        ]

    def write_tables(
        self,
        roles: Sequence[Mapping[Case, str]],
        notes: Sequence[str],
        *,
        warnings: Sequence[Problem] = (),
        estimates: QualityEstimates | None = None,
        model_descriptions: Sequence[str] = (),
        model_identities: Mapping[str, ModelIdentity] | None = None,
    ) -> Evaluation:
        """Write the tables, the figures and summary.json. `roles` has one entry per model.

        Raise InputError if there is no prediction at all to report on.
        """
        self._is_scoring_finished = True
        self._estimates = estimates or self._estimates
        self.problems += self._estimates.problems
        directory, write_output = self.workspace.directory, self.workspace.write_output
        if self._estimates.rows:
            write_output(directory / ESTIMATES_FILE, partial(write_rows, rows=self._estimates.rows))
        elif all(model.problems for result in self._results.values() for model in result.models):
            raise_problems(self.problems)

        rows = tuple(self._generate_rows(roles))
        warnings = (*warnings, *self._dataset.warnings)
        notes = (*notes, *self._estimates.notes, *map(str, warnings))
        summary = self._build_summary(rows, notes, has_estimates=estimates is not None)
        if summary.statistics:
            summary = replace(
                summary, methods=describe_evaluation(rows, summary, model_descriptions)
            )
        summary = replace(summary, model_identities=dict(model_identities or {}))
        evaluation = Evaluation(rows, summary, directory / REPORT_FILE)
        if self._options.with_figures:
            self._figures = list(render_figures(rows, summary))
        stored = _remove_directories(summary, self._dataset, [*self.problems, *warnings])
        has_instances = get_scorer_type(self._labels).matches_objects
        write_result_files(
            self.workspace, replace(evaluation, summary=stored), self._figures, has_instances
        )
        return evaluation

    def list_unrendered_examples(self, evaluation: Evaluation) -> list[Case]:
        """Return the report's cases that need `save_case` again, as they have no images."""
        cases = (case for _, case in self._choose_examples(evaluation))
        return [case for case in cases if not self._image_store.load(self._indices[case])]

    def write_report(self, evaluation: Evaluation) -> None:
        """Write report.html, and log the notes."""
        write_report(
            self.workspace,
            evaluation,
            self._figures,
            examples=[
                (example, self._image_store.load(self._indices[case]))
                for example, case in self._choose_examples(evaluation)
            ],
            review_examples=self._estimates.examples,
        )
        self.reported_evaluation = evaluation
        for note in evaluation.summary.notes:
            logger.warning("%s", escape_unprintable(note))
        if self.problems:
            path = escape_unprintable(str(evaluation.report))
            logger.warning("The report on what could be scored is in %s", path)

    def close(self) -> None:
        """Delete the stored slices once scoring is finished.

        Users pass on the output directory without its report, and expect no image in it.
        """
        if self._is_scoring_finished:
            for index in self._indices.values():
                self._image_store.delete(index)

    def _choose_examples(self, evaluation: Evaluation) -> list[tuple[ReportExample, Case]]:
        cases = {(case.site, case.name): case for case in self._results}
        examples = choose_examples(evaluation.rows)
        return [(example, cases[example.site, example.case]) for example in examples]

    def _generate_rows(self, roles: Sequence[Mapping[Case, str]]) -> Iterator[EvaluationRow]:
        has_objects = has_instance_ids(self._results)
        for index, name in enumerate(self._model_names):
            for case, case_result in self._results.items():
                result = case_result.models[index]
                for scores in result.scores:
                    if scores.name not in case.unannotated_structures:
                        yield make_row(
                            name,
                            case,
                            roles[index][case],
                            scores,
                            voxel_size=case_result.voxel_size,
                            nsd_tolerance=self._options.nsd_tolerance,
                            has_prediction=not result.problems,
                            objects=result.objects if has_objects else None,
                        )

    def _build_summary(
        self, rows: Sequence[EvaluationRow], notes: Sequence[str], *, has_estimates: bool
    ) -> EvaluationSummary:
        unlabelled = tuple(format_case_name(case) for case in self._dataset.cases if not case.label)
        summary = summarise_rows(rows, self._model_names, self._labels.names)
        return replace(
            summary,
            unlabelled=unlabelled,
            notes=(
                *summary.notes,
                *generate_case_notes(self._results, () if has_estimates else unlabelled),
                *notes,
            ),
            problems=tuple(dict.fromkeys(map(str, self.problems))),
            estimates=self._estimates.sites,
        )


@contextmanager
def open_evaluation_run(
    output_directory: Path,
    command: str,
    request: Mapping[str, object],
    dataset: Dataset,
    labels: Labels,
    model_names: Sequence[str],
    options: EvaluationOptions,
    *,
    has_estimates: bool = False,
) -> Iterator[EvaluationRun]:
    """Lock `output_directory` for a run. On exit, raise the problems that the run collected."""
    paths = list_result_paths(output_directory, get_scorer_type(labels).matches_objects)
    if has_estimates:
        paths += [output_directory / ESTIMATES_FILE, output_directory / PAGE_NAME]
    request = {**request, "labels": labels}
    if options.nsd_tolerance != SURFACE_DICE_TOLERANCE:  # runs of version 0.1.0 have no such entry
        request["--tolerance"] = float(options.nsd_tolerance)
    with lock_output_directory(output_directory, command, request, paths) as workspace:
        run = EvaluationRun(workspace, dataset, labels, model_names, options)
        try:
            yield run
        finally:
            run.close()
    raise_problems(run.problems, run.reported_evaluation)


def is_labelled(case: Case) -> bool:
    """Return whether `case` has a label, even an unusable one."""
    return bool(case.label or case.label_problems)


def list_labelled_cases(dataset: Dataset) -> list[Case]:
    return list(filter(is_labelled, dataset.cases))


def _remove_directories(
    summary: EvaluationSummary, dataset: Dataset, problems: Sequence[Problem]
) -> EvaluationSummary:
    """Return `summary` with each absolute path reduced to its file name."""
    paths = [Path(problem.subject) for problem in problems]
    paths += [path for case in dataset.cases for path in (*case.images, case.label) if path]
    parents = {parent for path in paths if path.is_absolute() for parent in path.parents[:-1]}
    prefixes = sorted((f"{parent}{os.sep}" for parent in parents), key=len, reverse=True)

    def remove_directories(text: str) -> str:
        for prefix in prefixes:
            text = text.replace(prefix, "")
        return text

    return replace(
        summary,
        notes=tuple(map(remove_directories, summary.notes)),
        problems=tuple(map(remove_directories, summary.problems)),
    )
