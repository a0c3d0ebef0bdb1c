"""The notes that qualify the metrics of a summary."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from siteadapt.adaptation.evaluation.measure import CaseResult, has_instance_ids
from siteadapt.adaptation.evaluation.roles import RoleFinder, SiteRelation
from siteadapt.adaptation.evaluation.rows import StructureOutcome
from siteadapt.adaptation.evaluation.score_table import ScoreTable
from siteadapt.adaptation.reports.formatting import format_count, format_name_list
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.label_values import format_label_values


def format_case_name(case: Case) -> str:
    return f"{case.site}/{case.name}"


def generate_case_notes(
    results: Mapping[Case, CaseResult], unlabelled: Sequence[str]
) -> Iterator[str]:
    if unlabelled:
        yield f"Cases without a label are not scored: {format_name_list(unlabelled)}."
    yield from _describe_unknown_values(
        {case: result.unknown_values for case, result in results.items()},
        "The reference holds values that the model does not know",
    )
    yield from _describe_unknown_values(
        {
            case: [value for model in result.models for value in model.unknown_values]
            for case, result in results.items()
        },
        "The prediction holds values that no reference has",
    )
    if not has_instance_ids(results) and any(m.objects for r in results.values() for m in r.models):
        yield "No reference has more than one instance id, so objects are not matched or scored."
    hash_counts = Counter(result.content_hash for result in results.values() if result.content_hash)
    repeated = [
        case for case, result in results.items() if hash_counts[result.content_hash or ""] > 1
    ]
    if repeated:
        names = format_name_list([format_case_name(case) for case in repeated])
        yield f"Some cases hold identical scans, and each of them counts in the means: {names}."


def describe_role_evidence(name: str, finder: RoleFinder, cases: Collection[Case]) -> Iterator[str]:
    """Yield what could not be established about the roles of the model `name`."""
    if not finder.has_complete_record:
        yield (
            f"{name}: overlap with the training subjects was not checked, nor were cropped or "
            "rescaled copies of training scans, as the record <model>-subjects.json beside the "
            "model is missing or incomplete. Only identical scans are recognised."
        )
    conclusions = {
        SiteRelation.PRESUMED_SAME: "so those cases are assumed to be the same people and are "
        "reported separately. If equal ids are different people, give them distinct subject ids",
        SiteRelation.PRESUMED_DIFFERENT: "but those cases are assumed to be other people at a site "
        "with the same numbering. If equal ids are the same people, add the scans that the model "
        "has seen to the evaluated site",
    }
    for relation, conclusion in conclusions.items():
        if names := sorted(
            {format_case_name(case) for case in finder.presumed[relation] if case in cases}
        ):
            listed = format_name_list(names)
            yield f"{name} has seen subjects with the ids of {listed}, {conclusion}."


def generate_row_notes(table: ScoreTable) -> Iterator[str]:
    groups, outcomes = table.split_by_role(), table.split_by("outcome")
    if groups.keys() == {"trained"}:
        yield "A model was trained on every case, so there is no headline score."
    elif groups and "unseen" not in groups:
        yield "No case is unseen, so the headline score is from scans that a model was adapted to."
    if any(len(group.list_values("role")) > 1 for group in groups.values()):
        yield (
            "A case that any model was trained on or adapted to is reported separately for all "
            "models, so that they are compared on the same cases."
        )
    if failed := outcomes.get(StructureOutcome.NO_PREDICTION):
        cases = format_count(failed.case_count, "case")
        yield f"A prediction is missing for {cases}, and is scored as empty."
    if false_alarms := outcomes.get(StructureOutcome.FALSE_ALARM):
        count = false_alarms.row_count
        yield (
            f"A structure that the reference lacks was predicted {format_count(count, 'time')}, "
            "and each such false positive scores 0 in that model's means."
        )


def _describe_unknown_values(by_case: Mapping[Case, Sequence[int]], message: str) -> Iterator[str]:
    if cases := [format_case_name(case) for case, values in by_case.items() if values]:
        values = format_label_values(sorted(set().union(*by_case.values())))
        yield f"{message} ({values}) in {format_name_list(cases)}, which count as background."
