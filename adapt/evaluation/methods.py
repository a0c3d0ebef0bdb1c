"""The methods paragraph of a paper, from the models' histories and the results."""

import platform
from collections.abc import Collection, Iterable, Iterator, Sequence
from importlib import metadata
from typing import TYPE_CHECKING

from siteadapt.adaptation.evaluation.results import EvaluationSummary
from siteadapt.adaptation.evaluation.rows import EvaluationRow
from siteadapt.adaptation.evaluation.score_table import ScoreTable
from siteadapt.adaptation.reports.formatting import format_count
from siteadapt.planner.metrics.lesions import LESION_IOU_THRESHOLD
from siteadapt.planner.runtime.text import escape_unprintable
from siteadapt.planner.runtime.version import VERSION

if TYPE_CHECKING:  # these need PyTorch, which `score` does not import
    from siteadapt.planner.model.history import HistoryEvent
    from siteadapt.planner.model.model import Model
    from siteadapt.planner.planning.plan import Plan

_REFERENCES = {
    "Bland and Altman 1986": "Statistical methods for assessing agreement between two methods of "
    "clinical measurement. Lancet 327(8476):307-310.",
    "Ganin et al. 2016": "Domain-adversarial training of neural networks. Journal of Machine "
    "Learning Research 17(59):1-35.",
    "Hatamizadeh et al. 2022": "Swin UNETR: Swin transformers for semantic segmentation of brain "
    "tumors in MRI images. arXiv:2201.01266.",
    "Heinrich et al. 2012": "MIND: Modality independent neighbourhood descriptor for multi-modal "
    "deformable registration. Medical Image Analysis 16(7):1423-1435.",
    "Holm 1979": "A simple sequentially rejective multiple test procedure. Scandinavian Journal of "
    "Statistics 6(2):65-70.",
    "Isensee et al. 2021": "nnU-Net: a self-configuring method for deep learning-based biomedical "
    "image segmentation. Nature Methods 18(2):203-211.",
    "Maier-Hein et al. 2024": "Metrics reloaded: recommendations for image analysis validation. "
    "Nature Methods 21(2):195-212.",
    "Myronenko 2018": "3D MRI brain tumor segmentation using autoencoder regularization. "
    "arXiv:1810.11654.",
    "Nikolov et al. 2021": "Clinically applicable segmentation of head and neck anatomy for "
    "radiotherapy. Journal of Medical Internet Research 23(7):e26151.",
    "Oquab et al. 2023": "DINOv2: Learning robust visual features without supervision. "
    "arXiv:2304.07193.",
    "Perone et al. 2019": "Unsupervised domain adaptation for medical imaging segmentation with "
    "self-ensembling. NeuroImage 194:1-11.",
    "Ronneberger et al. 2015": "U-Net: Convolutional networks for biomedical image segmentation. "
    "arXiv:1505.04597.",
    "Tarvainen and Valpola 2017": "Mean teachers are better role models. arXiv:1703.01780.",
}
_NETWORKS = {
    None: "U-Net (Ronneberger et al. 2015; Isensee et al. 2021)",
    "segresnet": "SegResNet (Myronenko 2018)",
    "dynunet": "DynUNet (Isensee et al. 2021)",
    "swinunetr": "Swin UNETR (Hatamizadeh et al. 2022)",
}
_ADAPTATION_METHODS = {
    "mean-teacher": "mean teacher self-training (Tarvainen and Valpola 2017)",
    "perone": "self-ensembling (Perone et al. 2019)",
    "dann": "domain-adversarial training (Ganin et al. 2016)",
    "histogram": "histogram matching",
}
_ENCODERS = {
    "facebook/dinov2-small": "the frozen encoder facebook/dinov2-small (Oquab et al. 2023)",
    "mind": "MIND features (Heinrich et al. 2012)",
}
_ROLE_CLAUSES = {
    "adapted": "a model had been adapted to without labels",
    "trained": "a model had been trained on",
}


def describe_model(subject: str, model: "Model") -> str:
    """Return sentences on the networks and the history of `model`, which `subject` names."""
    stages = [stage for member in model.members for stage in member.iterate_stages()]
    networks = (_describe_network(stage.plan, len(stage.folds)) for stage in stages)
    sentences = [f"{subject} consists of {_join_phrases(networks)}."]
    is_ensemble = sum(len(stage.folds) for stage in stages) > 1
    trained: set[str] = set()
    for event in model.history:
        sentences += _describe_event(event, len(set(event.trained) - trained), is_ensemble)
        trained.update(event.trained)
    if reference := model.reference:
        encoder = _ENCODERS.get(reference.encoder, reference.encoder)
        use = "estimates the quality of masks"
        if reference.blend:
            use += f", and one with a weight of {reference.blend.weight:.2f} in the predictions"
        sentences.append(f"The model includes a reference head on {encoder} that {use}.")
    if model.keep_largest:
        sentences.append("Post-processing keeps the largest component of selected structures.")
    return " ".join(sentences)


def describe_evaluation(
    rows: Sequence[EvaluationRow],
    summary: EvaluationSummary,
    model_descriptions: Sequence[str],
    aggregated_sites: Sequence[str] = (),
) -> str:
    """Return the methods of `evaluate`, or without `model_descriptions` of `score`.

    `aggregated_sites` are in `summary`, but have no `rows`.
    """
    table = ScoreTable.from_rows(rows)
    sentences = [
        f"The masks of {_join_phrases(summary.models)} were compared with reference labels"
    ]
    if rows:
        cases = format_count(table.case_count, "case")
        subjects, sites = (format_count(len(table.list_values(n)), n) for n in ("subject", "site"))
        sentences[0] += f" in {cases} from {subjects} at {sites}{', and' * bool(aggregated_sites)}"
    if aggregated_sites:
        sentences[0] += (
            f" at {format_count(len(aggregated_sites), 'site')} that shared only aggregates, "
            "without those of small groups"
        )
    sentences[0] += "."
    for role, group in table.split_by_role().items():
        if clause := _ROLE_CLAUSES.get(role):
            cases = format_count(group.case_count, "case")
            sentences.append(f"Results are separate for {cases} whose subjects {clause}.")
    if not model_descriptions:
        sentences.append("Overlap of these cases with the training data was not checked.")
    if failed := {(row.site, row.case) for row in rows if row.outcome == "no_prediction"}:
        cases = format_count(len(failed), "case")
        sentences.append(f"In {cases}, a missing prediction was scored as an empty mask.")
    metrics = {item.metric for item in summary.statistics}
    sentences += describe_metrics(metrics, summary.nsd_tolerance, summary.distance_unit)
    sentences.append(
        "Volumes were compared by bias and limits of agreement (Bland and Altman 1986)."
    )
    sentences.append("Means, medians and quartiles are over cases.")
    if any(item.low is not None for item in summary.statistics):
        sentences.append(describe_intervals("with a jackknife variance over subjects"))
    if any(item.p is not None for item in summary.comparisons):
        sentences.append(describe_tests(summary.models[0], "the sites and models of each table"))
    return format_methods([*model_descriptions, " ".join(sentences)], bool(model_descriptions))


def describe_metrics(
    metrics: Collection[str], nsd_tolerance: float | None, unit: str
) -> Iterator[str]:
    names = {
        "ap50": "the average precision of objects matched at an IoU of 0.5",
        "panoptic_quality": "the panoptic quality",
        "dice": "the Dice similarity coefficient",
        "hd95": "the 95th percentile Hausdorff distance (HD95)",
        "assd": "the average symmetric surface distance (ASSD)",
        "nsd": f"the normalised surface Dice (NSD; Nikolov et al. 2021) at {nsd_tolerance or 0:g} "
        + unit,
        "lesion_f1": "lesion-wise recall, precision and F1, for which connected components were "
        f"matched one to one at an IoU above {LESION_IOU_THRESHOLD:g}",
    }
    used = _join_phrases(phrase for name, phrase in names.items() if name in metrics)
    yield f"Following Metrics Reloaded (Maier-Hein et al. 2024), accuracy was measured by {used}."
    yield (
        "A case's score is the mean over its structures. A structure in only one of the two masks "
        "scored 0, with the image diagonal as its distance, and one in neither mask was left out."
    )


def describe_intervals(variance: str) -> str:
    return (
        f"The 95% confidence intervals are Student's t intervals {variance}, widened for skewness "
        "and for failed masks that a small sample may miss."
    )


def describe_tests(baseline: str, family: str) -> str:
    return (
        f"Paired changes from {baseline} were tested with the two-sided Wilcoxon signed-rank test "
        f"on the subjects' means, with Holm's correction (Holm 1979) over {family}. In these "
        "changes, a correctly empty mask had the best possible value."
    )


def format_methods(paragraphs: Sequence[str], uses_torch: bool) -> str:
    """Return `paragraphs` with the software versions and the references that they cite."""
    libraries = {"PyTorch": "torch"} if uses_torch else {}
    libraries |= {"NumPy": "numpy", "SciPy": "scipy", "scikit-image": "scikit-image"}
    versions = [f"{name} {metadata.version(package)}" for name, package in libraries.items()]
    software = _join_phrases([f"Python {platform.python_version()}", *versions])
    *others, last = map(escape_unprintable, paragraphs)
    text = "\n\n".join([*others, f"{last} The analysis used siteadapt {VERSION} with {software}."])
    references = [f"{key}. {title}" for key, title in _REFERENCES.items() if key in text]
    return "\n".join([text, "", "References", *references, ""])


def _describe_network(plan: "Plan", fold_count: int) -> str:
    network = plan.network
    name = _NETWORKS.get(network.builder, f"network of the plugin {network.builder}")
    kind = f"{plan.ndim}D {'residual ' * (network.residual and not network.builder)}{name}"
    patch = " × ".join(map(str, plan.patch[-plan.ndim :]))
    folds = f"{fold_count} folds of " if fold_count > 1 else ""
    mirroring = " and test-time mirroring" * plan.inference.mirror
    return f"{folds}a {kind} with patches of {patch} voxels{mirroring}"


def _describe_event(
    event: "HistoryEvent", new_label_count: int, is_ensemble: bool
) -> Iterator[str]:
    """`new_label_count` counts the labelled scans that no earlier event was trained on."""
    details, version = event.details, f"siteadapt {event.siteadapt_version}"
    labelled = format_count(len(event.trained), "labelled scan")
    steps = (
        f" for {details['steps']} steps{' in total' * is_ensemble}" if details.get("steps") else ""
    )
    run = version + (f", seed {details['seed']}" if "seed" in details else "")
    if event.command == "import-nnunet":
        yield f"It was trained with nnU-Net (Isensee et al. 2021) and imported with {version}."
    elif details.get("method") == "ema-only":
        average = "an exponential moving average of the weights"
        yield f"It was trained further on {labelled}{steps}, with {average} ({run})."
    elif event.command == "adapt" and event.adapted:
        method = _ADAPTATION_METHODS.get(str(details.get("method")), details.get("method"))
        scans = format_count(len(event.adapted), "unlabelled scan")
        scans += f" and {format_count(new_label_count, 'new labelled scan')}" * bool(
            new_label_count
        )
        source = "without" if details.get("source_free") else "with"
        yield f"It was adapted to {scans} by {method}{steps}, {source} the source scans ({run})."
    elif event.command in ("adapt", "train-source", "select"):
        is_fine_tuned = event.command == "adapt" or details.get("fine_tuned")
        verb = "fine-tuned" if is_fine_tuned else "trained"
        selection = ", and selected by cross-validation" * (event.command == "select")
        yield f"It was {verb} on {labelled}{steps}{selection} ({run})."
    elif event.command == "merge-models":
        yield (
            f"The last {len(event.parents)} adaptations each started from the same model, and "
            f"their weights were averaged ({version})."
        )
    else:
        yield f"It was then processed with the command {event.command} ({version})."
    if (guard := details.get("guard")) == "reverted":
        yield "The adapted weights showed no improvement, so the earlier weights were kept."
    elif guard not in (None, "passed"):  # format 1 stored a clause
        yield f"The adaptation's guard {guard}."


def _join_phrases(phrases: Iterable[str]) -> str:
    *others, last = phrases
    return f"{', '.join(others)} and {last}" if others else last
