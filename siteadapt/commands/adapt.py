"""`adapt`: adapt a model to a target site with unlabelled scans."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from siteadapt.adaptation.methods.base import Method
from siteadapt.adaptation.methods.registry import DEFAULT_METHOD, MethodSpec, choose_method
from siteadapt.adaptation.training.adapter import Adapter
from siteadapt.adaptation.training.comparison import CaseChange, compare_models
from siteadapt.adaptation.training.inputs import AdaptationInputs, read_inputs
from siteadapt.adaptation.training.report import (
    get_report_paths,
    record_verdicts,
    write_adaptation_report,
)
from siteadapt.adaptation.training.schedule import select_validation_cases, split_target
from siteadapt.adaptation.training.target_reference import is_cross_fitted
from siteadapt.planner.data.discovery import DataSource
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.model.annotations import Annotations
from siteadapt.planner.model.model import Model
from siteadapt.planner.model.storage import compute_model_digest, load_model
from siteadapt.planner.model.subject_record import write_subject_record
from siteadapt.planner.pipeline.training_run import TrainingRun
from siteadapt.planner.runtime.device import Device, find_device
from siteadapt.planner.runtime.distributed import join_process_group
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.time_budget import TimeBudget
from siteadapt.planner.runtime.workspace import check_output_conflicts

COMMAND = "adapt"


def adapt(
    model: str | Path,
    target: DataSource,
    out: str | Path,
    *,
    source: DataSource | None = None,
    source_free: bool = False,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    sites: Sequence[str] | None = None,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    rater: str | None = None,
    method: str | type[Method] = DEFAULT_METHOD,
    settings: Mapping[str, object] | None = None,
    use_labels: bool = False,
    report: bool = True,
    accept_predictions: bool = False,
    device: str = "auto",
    note: str | None = None,
    site_name: str | None = None,
) -> Path:
    """Adapt `model` to `target`, write the result to the directory `out`, and return `out`.

    Repeating an interrupted call resumes it. `model` is not changed, and no label of `target` is
    opened without `use_labels`. `method` is a registered name or a subclass of `Method`, and
    `settings` are its options. The `report` is written beside `out`, as `<out>-report.html`
    and `<out>-report.json`.
    """
    time_budget, compute_device, out = TimeBudget(minutes, steps), find_device(device), Path(out)
    if (source is not None) == source_free:
        raise InputError(
            "--source and --source-free",
            "exactly one of them is needed",
            "Give --source the scans that trained the model, or --source-free if you lack them",
        )
    spec = choose_method(method, settings or {}, source_free)
    if out.resolve().is_relative_to(Path(model).resolve()):
        raise InputError(out, "would change the model that is adapted", "Choose another --out")
    group = join_process_group(compute_device.torch_device)
    report_paths = get_report_paths(out)
    group.run_on_rank_zero(lambda: check_output_conflicts(out, COMMAND))
    group.run_on_rank_zero(lambda: check_output_conflicts(out, COMMAND, report_paths))
    selection = Selection.from_options(series, structures, rater)
    inputs = read_inputs(
        load_model(model), target, sites, source, use_labels, accept_predictions, selection
    )

    target_sites = (case.record.case.site for case in inputs.target)
    annotations = Annotations.from_options(note, site_name, target_sites)
    parent_checksum = compute_model_digest(model)
    request = _make_request(parent_checksum, inputs, spec)
    changes: list[CaseChange] = []
    with TrainingRun(COMMAND, out, request, time_budget, compute_device, seed, group) as run:
        if not run.is_finished:
            adapter = Adapter(inputs, spec, run, report)
            plans = run.load_plans() or run.store_plans(adapter.make_plans())
            delivered, changes = adapter.adapt_model(plans)
            run.save_model(record_verdicts(delivered.record_parent(parent_checksum), changes))
        group.run_on_rank_zero(lambda: annotations.write_to_model(out))

    records = [case.record for case in inputs.cases]
    group.run_on_rank_zero(lambda: write_subject_record(out, records, Path(model)))
    if report and group.is_rank_zero and not all(path.exists() for path in report_paths):
        delivered = load_model(out)
        changes = changes or _repeat_comparison(inputs, delivered, compute_device)
        write_adaptation_report(report_paths, delivered, inputs.target, changes)
    return out


def _repeat_comparison(
    inputs: AdaptationInputs, delivered: Model, device: Device
) -> list[CaseChange]:
    """Compare a finished run's model with the original, on the scans that the run compared."""
    own, reference = inputs.model.reference, delivered.reference
    if reference:
        reference = replace(reference, blend=own.blend if own else None)
    sites = split_target(inputs.target, is_cross_fitted(inputs))
    cases = select_validation_cases(sites, inputs.model)
    count = int(delivered.history[-1].details.get("compared_scans") or len(cases))
    before = replace(inputs.model, reference=reference)
    return compare_models(before, delivered, cases[:count], device)


def _make_request(
    parent_checksum: str, inputs: AdaptationInputs, spec: MethodSpec
) -> dict[str, object]:
    """Return what determines the result, apart from the budget and the seed."""
    request: dict[str, object] = {
        "model": parent_checksum,
        "target data": [case.identity for case in inputs.target],
        "source data": [case.identity for case in inputs.source],
        "--method": spec.name,
        "--set": spec.options,
    }
    if code_digest := spec.method_class.code_digest:
        request["method source code"] = code_digest
    return request
