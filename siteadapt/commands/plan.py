"""`plan`: derive the plan for a data set, with the reason for each choice."""

import json
from collections.abc import Sequence
from pathlib import Path

from siteadapt.planner.data.discovery import DataSource, find_cases
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.interop.nnunet.description import read_fingerprint
from siteadapt.planner.interop.nnunet.plans import to_nnunet_plans
from siteadapt.planner.pipeline.planning import PlanOptions, plan_stages
from siteadapt.planner.planning.nnunet_plans import make_nnunet_plans
from siteadapt.planner.planning.plan import Plan
from siteadapt.planner.planning.plan_file import make_plan_document
from siteadapt.planner.planning.source import analyse_source
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.device import find_device
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.time_budget import TimeBudget


def plan(
    data: DataSource,
    *,
    out: str | Path | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    sites: Sequence[str] | None = None,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    rater: str | None = None,
    network: str | None = None,
    config: str | None = None,
    like_nnunet: bool = False,
    preset: str | None = None,
    gpu_memory: float | None = None,
    task: str | None = None,
    accept_predictions: bool = False,
    device: str = "auto",
) -> tuple[Plan, ...]:
    """Return the plan that `train_source` would use, preceded by its first stage in a cascade.

    With `like_nnunet`, return all of nnU-Net's configurations, and write `out` in its format.
    """
    time_budget = TimeBudget(minutes, steps)
    options = PlanOptions(config, like_nnunet, preset, gpu_memory, network)
    if out is not None and Path(out).exists():
        raise InputError(
            out, "exists already, and nothing is ever overwritten", "Choose another --out"
        )
    if like_nnunet and network:
        raise InputError("--network", "cannot be stored in nnU-Net's plans", "Drop --like-nnunet")
    root = Path(data) if isinstance(data, str | Path) else None
    if like_nnunet and root and (root / "dataset_fingerprint.json").exists() and not sites:
        fingerprint, contents = read_fingerprint(root)
        suffix = ".nii.gz"
    else:
        selection = Selection.from_options(series, structures, rater)
        source = analyse_source(find_cases(data, sites, accept_predictions, selection), task=task)
        fingerprint, contents, suffix = source.fingerprint, source.contents, source.file_suffix
        root = root or source.inspection.dataset.root
    if like_nnunet and not fingerprint.objects:
        plans = make_nnunet_plans(fingerprint, contents, options.get_memory_budget())
        stages = tuple(plans.values())
        document = to_nnunet_plans(
            plans,
            fingerprint,
            dataset_name=root.resolve().name,
            plans_name=f"nnUNetResEncUNet{preset.upper()}Plans" if preset else "nnUNetPlans",
            file_suffix=suffix,
        )
    else:
        stages = plan_stages(fingerprint, contents, options, time_budget, find_device(device))
        document = make_plan_document(stages)
    if out is not None:
        write_atomically(Path(out), json.dumps(document, indent=2) + "\n")
    return stages
