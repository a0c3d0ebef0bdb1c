"""Quality estimates for the unlabelled cases of `evaluate`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from siteadapt.adaptation.evaluation.models import CaseReader, EvaluatedModel
from siteadapt.adaptation.evaluation.notes import format_case_name
from siteadapt.adaptation.evaluation.results import QualityEstimates
from siteadapt.adaptation.evaluation.summary import TRUE_NEGATIVE_SCORE, group_by
from siteadapt.adaptation.quality.assessment import UNCALIBRATED_WARNING, Assessment
from siteadapt.adaptation.quality.audit import AuditedSiteEstimate, correct_estimate, is_audit
from siteadapt.adaptation.quality.site_estimate import SiteEstimate
from siteadapt.adaptation.quality.sites import estimate_site, find_positive_indices
from siteadapt.adaptation.quality.table import make_quality_rows
from siteadapt.adaptation.reports.formatting import format_estimate, format_name_list
from siteadapt.adaptation.review.images import ReviewRenderer
from siteadapt.adaptation.review.page import ReviewEntry, ReviewItem, ReviewPage
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.labels import Labels
from siteadapt.planner.runtime.case_store import CaseResultStore
from siteadapt.planner.runtime.errors import InputError, Problem
from siteadapt.planner.runtime.hashing import compute_digest
from siteadapt.planner.runtime.workspace import Workspace

_EXAMPLES_PER_SITE = 2

# Returns each model's Dice on a labelled case, or None if it could not be scored.
_DiceGetter = Callable[[Case], Sequence[float] | None]


class QualityEstimator:
    """Assesses the masks of the unlabelled `cases`. A case counts for all models or for none."""

    def __init__(
        self,
        models: Sequence[EvaluatedModel],
        cases: Sequence[Case],
        labels: Labels,
        workspace: Workspace,
    ) -> None:
        self._models = models
        self._indices = {case: index for index, case in enumerate(cases)}
        self._store = CaseResultStore(workspace.scratch_directory, Assessment, ".assessment.json")
        self._page = ReviewPage(workspace)
        self._renderers = {
            model: ReviewRenderer(model.model, model.predictor, labels, model.value_map)
            for model in (models if cases else ())
        }
        self._assessments: dict[Case, list[Assessment]] = {}
        self._problems: dict[Case, tuple[Problem, ...]] = {}

    def assess_case(self, reader: CaseReader) -> None:
        """Assess each model's mask, unless the scan is already recognised as a training scan."""
        case = reader.case
        if any(model.role_finder.get_content_role(case) == "trained" for model in self._models):
            return
        try:
            self._assessments[case] = [
                self._load_or_assess(reader, model, self._get_key(case, model))
                for model in self._models
            ]
        except InputError as error:
            self._problems[case] = error.problems

    def summarise_cases(
        self, roles: Sequence[Mapping[Case, str]], labelled: Sequence[Case], get_dice: _DiceGetter
    ) -> QualityEstimates:
        """Write review.html, and return the estimates. A site's `labelled` cases may be an audit.

        Cases that are "trained" in any model's `roles` are left out.
        """
        trained = {case for own in roles for case, role in own.items() if role == "trained"}
        cases = [case for case in self._assessments if case not in trained]
        assessments = {
            model: {case: self._assessments[case][index] for case in cases}
            for index, model in enumerate(self._models)
        }
        notes = [
            f"{model.name}: {UNCALIBRATED_WARNING}"
            for model in self._models
            if not model.model.has_estimates
        ]
        if names := [format_case_name(case) for case in self._indices if case in trained]:
            notes.append(f"No estimate, as a model was trained on them: {format_name_list(names)}.")
        sites: list[SiteEstimate] = []
        for site, site_cases in group_by(cases, lambda case: case.site).items():
            estimates = [
                estimate_site(site, model.name, [by_case[case] for case in site_cases], model.model)
                for model, by_case in assessments.items()
            ]
            sample = [case for case in labelled if case.site == site and case not in trained]
            others = [case for case in self._indices if case.site == site and case not in trained]
            dice = [scores for case in sample if (scores := get_dice(case))]
            if is_audit(sample, others) and len(dice) == len(sample):
                estimates = list(self._apply_audit(estimates, sample, dice, site_cases))
            notes += _describe_audit(estimates, len(sample))
            sites += estimates
        return QualityEstimates(
            rows=[
                {"model": model.name, **row, "subject": case.subject}
                for model, by_case in assessments.items()
                for case, row in zip(by_case, make_quality_rows(by_case), strict=True)
            ],
            sites=tuple(sites),
            examples=self._write_review(cases),
            notes=tuple(notes),
            problems=tuple(
                problem
                for case, problems in self._problems.items()
                if case not in trained
                for problem in problems
            ),
        )

    def _apply_audit(
        self,
        estimates: Sequence[SiteEstimate],
        sample: Sequence[Case],
        dice: Sequence[Sequence[float]],
        others: Sequence[Case],
    ) -> Iterator[SiteEstimate]:
        """Correct each model's estimate with its `dice` on `sample`, by case and model."""
        for index, (model, estimate) in enumerate(zip(self._models, estimates, strict=True)):
            if "dice" not in estimate.estimates:
                yield estimate
                continue
            assessments = [
                self._load_or_assess(CaseReader(case), model, self._get_key(case, model))
                for case in sample
            ] + [self._assessments[case][index] for case in others]
            # Every empty mask gets one value, so that it cannot depend on being in the sample.
            empty_count = sum(not any(item.volumes) for item in assessments)
            negative_count = len(assessments) - len(find_positive_indices(assessments, model.model))
            empty_score = TRUE_NEGATIVE_SCORE * negative_count / max(empty_count, 1)
            values = [
                (item.dice or 0) if any(item.volumes) else empty_score for item in assessments
            ]
            measured = [scores[index] for scores in dice]
            corrected = correct_estimate(measured, values[: len(sample)], values[len(sample) :])
            yield AuditedSiteEstimate(
                **vars(replace(estimate, estimates=estimate.estimates | {"dice": corrected})),
                audited=len(sample),
                uncorrected=estimate.estimates["dice"],
            )

    def _write_review(self, cases: Sequence[Case]) -> tuple[ReviewItem, ...]:
        """Write review.html, and return each site's worst masks."""
        has_several_models = len(self._models) > 1
        entries = [
            ReviewEntry(
                self._get_key(case, model),
                case,
                assessment,
                model=model.name if has_several_models else "",
            )
            for case in cases
            for model, assessment in zip(self._models, self._assessments[case], strict=True)
        ]
        sites = group_by(self._page.write_entries(entries), lambda item: item.site)
        return tuple(item for site in sorted(sites) for item in sites[site][:_EXAMPLES_PER_SITE])

    def _get_key(self, case: Case, model: EvaluatedModel) -> str:
        case_key = self._indices.get(case, compute_digest([case.site, case.name]))
        return f"{case_key}-{self._models.index(model)}"

    def _load_or_assess(self, reader: CaseReader, model: EvaluatedModel, key: str) -> Assessment:
        case, assessment = reader.case, self._store.load(key)
        needs_images = case in self._indices and not self._page.has_images(key)
        if assessment and not needs_images:
            return assessment
        image, name = reader.load_input(model).image, str(case.images[0])
        mask = model.predictor.predict_mask(image, name)
        if assessment is None:
            assessment = model.assessor.assess_mask(image, mask, name)
        if needs_images:
            images = self._renderers[model].render_case(model.inputs[case], image, mask, assessment)
            self._page.save_images(key, images)
        return self._store.save(key, assessment)


def _describe_audit(estimates: Sequence[SiteEstimate], labelled_count: int) -> list[str]:
    """Return the notes on one site, which has `labelled_count` cases that trained no model."""
    audited = [item for item in estimates if isinstance(item, AuditedSiteEstimate)]
    if labelled_count and not audited and any(item.estimates for item in estimates):
        return [
            f"The labels at {estimates[0].site} do not correct its estimated Dice, as they are not "
            "a complete random sample from `siteadapt suggest --audit`."
        ]
    return [
        f"The Dice of {item.model} at {item.site} is corrected with {item.audited} audited scans, "
        f"from {item.uncorrected.value:.2f} to {format_estimate(item.estimates['dice'])}. "
        f"This is a 95% interval for the mean of all {item.cases + item.audited} scans."
        for item in audited
    ]
