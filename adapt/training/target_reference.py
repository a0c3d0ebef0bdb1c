"""The reference model during adaptation: providing one, and self-training a copy of its head."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from siteadapt.adaptation.methods.adaptation_data import (
    AdaptationData,
    ReferenceScan,
    ReferenceSite,
)
from siteadapt.adaptation.methods.mean_teacher.pseudo_labels import make_pseudo_label
from siteadapt.adaptation.methods.mean_teacher.teacher import (
    compute_reference_weight,
    make_site_probe,
)
from siteadapt.adaptation.training.inputs import AdaptationCase, AdaptationInputs
from siteadapt.adaptation.training.schedule import (
    MIN_SCANS_PER_SITE,
    TargetSite,
    compute_blend_work_ratio,
)
from siteadapt.planner.data.labels import Labels
from siteadapt.planner.data.splits import select_holdout
from siteadapt.planner.inference.sliding_window import SlidingWindowInferer
from siteadapt.planner.networks.build import Weights, interpolate_weights
from siteadapt.planner.pipeline.reference_fitting import ReferenceTrainer, fit_source_reference
from siteadapt.planner.preprocessing.volumes import Volume
from siteadapt.planner.reference.agreement import compute_confidence, compute_mean_score
from siteadapt.planner.reference.inference import ReferencePredictor, compute_stack_work
from siteadapt.planner.reference.reference import Blend, Reference
from siteadapt.planner.reference.settings import SETTINGS
from siteadapt.planner.reference.stacks import label_stack
from siteadapt.planner.runtime.distributed import ProcessGroup
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.progress import track_progress
from siteadapt.planner.runtime.time_budget import (
    ENCODING_WORK_RATIO,
    MAX_REFERENCE_WORK,
    NEW_HEAD_WORK_RATIO,
    SELF_LABELLING_TILES_PER_PATCH,
)

log = logging.getLogger(__name__)

_MAX_LOGIT_BYTES = 2**30
_LABEL_LOGIT = 10.0
_MIN_BLEND_HEAD_WORK = 5e5  # about 20 views


def has_usable_reference(inputs: AdaptationInputs) -> bool:
    """Return whether the model's head can validate. With --source, only an independent one can."""
    reference = inputs.model.reference
    return bool(
        reference and (reference.is_independent or not inputs.source) and reference.is_available()
    )


def check_encoder_availability(inputs: AdaptationInputs, group: ProcessGroup) -> None:
    """Raise `InputError` unless all processes of `group` have the model's encoder, or none has."""
    if reference := inputs.model.reference:
        group.run_on_rank_zero(reference.is_available)  # one download serves a shared cache
        ranks = range(group.world_size)
        if len(set(group.map_items(lambda _: reference.is_available(), ranks))) > 1:
            cause = f"only some of its machines have the encoder {reference.encoder}"
            raise InputError("torchrun", cause, "See `siteadapt download-encoder`")


def needs_new_head(inputs: AdaptationInputs) -> bool:
    return not has_usable_reference(inputs) or any(case.label_hash for case in inputs.target)


def is_cross_fitted(inputs: AdaptationInputs) -> bool:
    """Return whether the validating head learns from nothing but the model's own masks."""
    if any(case.label_hash for case in inputs.cases):
        return False
    reference = inputs.model.reference
    return not (reference and reference.is_independent and has_usable_reference(inputs))


class TargetReference:
    """The validating `reference`, and its predictions of the target scans that teach.

    `work` is that of adapting all networks.
    """

    reference: Reference

    def __init__(
        self,
        inputs: AdaptationInputs,
        sites: Sequence[TargetSite],
        trainer: ReferenceTrainer,
        work: float,
    ) -> None:
        self._inputs, self._sites, self._trainer, self._work = inputs, sites, trainer, work
        self._logits: dict[AdaptationCase, Tensor] = {}

    def fit_validator(
        self, data: AdaptationData, volumes: dict[AdaptationCase, Volume], weights: Weights
    ) -> None:
        """Set `reference`: the model's own, or a new one. Labelled target scans extend either.

        `weights` are the model's first network, and `volumes` are the target's on its grid.
        """
        inputs, trainer = self._inputs, self._trainer
        work = min(NEW_HEAD_WORK_RATIO * self._work, MAX_REFERENCE_WORK)
        labelled = [case for site in self._sites for case in site.labelled]
        if has_usable_reference(inputs) and inputs.model.reference:
            self.reference = inputs.model.reference
        elif inputs.source:
            work /= 1 + bool(labelled)
            self.reference = self._fit_on_source(data, weights, work)
        elif labelled:
            self.reference = trainer.plan_reference(data.labelled)
        else:
            self.reference = self._fit_on_own_masks(data, volumes, weights, work)
        if not labelled:
            return
        log.info("Fitting the reference model on the labelled target scans.")
        head, _ = trainer.fit_head(
            "labelled-target",
            self.reference,
            lambda: _balance(self._sample_source_stacks(work), self._prepare_stacks(labelled)),
            work,
        )
        self.reference = replace(self.reference, head=head, is_independent=True)

    def predict_target(self) -> None:
        """Predict as many teaching scans of each site as the work allows."""
        reference, trainer = self.reference, self._trainer
        predictor = ReferencePredictor(reference, trainer.labels, trainer.run.device)
        sites = [site for site in self._sites if site.teaching]
        for site in sites:
            work, byte_count = 0.0, 0
            for count, case in enumerate(track_progress(site.teaching, "Encoding the target")):
                is_over_budget = work * len(sites) > ENCODING_WORK_RATIO * self._work
                if count >= MIN_SCANS_PER_SITE and (
                    is_over_budget or byte_count * len(sites) > _MAX_LOGIT_BYTES
                ):
                    break
                (stack,) = self._prepare_stacks([case])
                self._logits[case] = predictor.predict_stack(stack)
                work += compute_stack_work(stack, reference.encoder, reference.geometry)
                byte_count += self._logits[case].nbytes

    def attach_to_data(
        self, data: AdaptationData, volumes: dict[AdaptationCase, Volume]
    ) -> AdaptationData:
        """Return `data` with the reference's predictions. `volumes` are on the grid of `data`."""
        sites = [
            ReferenceSite(
                [ReferenceScan(volumes[c], self._logits[c]) for c in self._list_predicted(site)],
                compute_mean_score(
                    compute_confidence(self._logits[case], data.labels)
                    for case in self._list_predicted(site)
                ),
                [
                    ReferenceScan(volumes[case], _encode_label(volumes[case], data.labels))
                    for case in site.labelled[:MIN_SCANS_PER_SITE]
                ],
            )
            for site in self._sites
            if site.teaching
        ]
        return replace(data, reference=self.reference, reference_sites=sites)

    def fit_blend(
        self, data: AdaptationData, inferer: SlidingWindowInferer, is_retaining: bool
    ) -> Blend | None:
        """Self-train a copy of the head beside the adapted U-Net of `inferer`.

        Return None where the U-Net is better alone, unless the run `is_retaining` earlier sites
        that rely on the blend. `data` comes from `attach_to_data`.
        """
        reference = self.reference
        if data.labels.instances or not reference.is_independent:
            return None
        # Predictions are not filtered, so false positives count against the U-Net here.
        probes = [replace(make_site_probe(s, data), profile=None) for s in data.reference_sites]
        tile_budget = SELF_LABELLING_TILES_PER_PATCH * data.patch_count / len(probes) / 2
        agreements = self._trainer.run.process_group.map_items(
            lambda probe: probe.limit_tiles(tile_budget, data.plan).compute_agreement(inferer),
            probes,
        )
        pairs = list(zip(data.reference_sites, agreements, strict=True))
        weight = max(compute_reference_weight(data, *pair) for pair in pairs)
        work = min(compute_blend_work_ratio(self._inputs.model) * self._work, MAX_REFERENCE_WORK)
        if is_retaining and reference.blend:
            weight = max(weight, reference.blend.weight)
        elif weight < SETTINGS.min_blend_weight:
            return None
        # The validating head has just been fitted on the target's labels, if there are any.
        has_labels = any(site.labelled for site in self._sites)
        start = reference.blend.head if reference.blend and not has_labels else reference.head
        if work < _MIN_BLEND_HEAD_WORK:
            return Blend(start, weight) if reference.blend else None

        def load_stacks() -> list[Volume]:
            stacks = self._prepare_stacks([c for site in self._sites for c in site.labelled])
            sites = (site for site in self._sites if site.teaching)
            for site, (predicted, agreement) in zip(sites, pairs, strict=True):
                site_weight = compute_reference_weight(data, predicted, agreement)
                count = self._count_affordable(data, predicted.scans[0].volume)
                cases = self._list_predicted(site)[:count]
                for stack, scan in zip(self._prepare_stacks(cases), predicted.scans, strict=False):
                    volume = scan.volume
                    slabs = inferer.predict_logits(volume.read_image(), volume.read_prior_classes())
                    if label := make_pseudo_label(slabs, scan, site_weight, data):
                        stacks.append(label_stack(stack, label.classes, data.labels))
            return _balance(self._sample_source_stacks(work), stacks)

        head, _ = self._trainer.fit_head("blend", replace(reference, head=start), load_stacks, work)
        # Halfway, the head has gained as much, and has copied fewer of the pseudo-labels' errors.
        return Blend(interpolate_weights(start, head, SETTINGS.update_fraction), weight)

    def _fit_on_source(self, data: AdaptationData, weights: Weights, work: float) -> Reference:
        cases, run = self._inputs.source, self._trainer.run
        holdout = select_holdout([case.record for case in cases], range(len(cases)))
        pairs = [(case.record, case.label_hash) for case in cases]
        fitted = fit_source_reference(self._trainer, pairs, data.source, holdout, work)
        if not holdout:
            return fitted.reference
        # The U-Net was trained on these scans, which errs towards trusting it.
        scores = run.process_group.run_on_rank_zero(
            lambda: fitted.compare_with_network(weights, data.plan, data.labels, run).holdout
        )
        return replace(fitted.reference, holdout=scores)

    def _fit_on_own_masks(
        self,
        data: AdaptationData,
        volumes: dict[AdaptationCase, Volume],
        weights: Weights,
        work: float,
    ) -> Reference:
        log.info("The model has no reference model, so one is fitted on its own masks.")
        inferer, masks = data.load_inferer(weights, self._trainer.run.device), {}
        for site in self._sites:
            for case in site.teaching[: self._count_affordable(data, volumes[site.teaching[0]])]:
                volume = volumes[case]
                slabs = inferer.predict_logits(volume.read_image(), volume.read_prior_classes())
                label = make_pseudo_label(slabs, ReferenceScan(volume, torch.empty(0)), 0, data)
                classes = label.classes if label else torch.zeros(volume.shape, dtype=torch.uint8)
                masks[case] = replace(volume, pseudo_labels={"classes": classes})
        self.reference = self._trainer.plan_reference(list(masks.values()))

        def load_stacks() -> list[Volume]:
            pairs = zip(self._prepare_stacks(list(masks)), masks.values(), strict=True)
            return [label_stack(stack, mask.read_classes(), data.labels) for stack, mask in pairs]

        head, _ = self._trainer.fit_head("own-masks", self.reference, load_stacks, work)
        return replace(self.reference, head=head, is_independent=False)

    def _count_affordable(self, data: AdaptationData, volume: Volume) -> int:
        """Return how many scans like `volume` the U-Net may label for a head, at each site."""
        tile_budget = SELF_LABELLING_TILES_PER_PATCH * data.patch_count / len(self._sites)
        return max(MIN_SCANS_PER_SITE, int(tile_budget / data.count_tiles(volume)))

    def _list_predicted(self, site: TargetSite) -> list[AdaptationCase]:
        return [case for case in site.teaching if case in self._logits]

    def _sample_source_stacks(self, work: float) -> list[Volume]:
        return self._prepare_stacks(
            self._trainer.sample_cases(self.reference, self._inputs.source, work)
        )

    def _prepare_stacks(self, cases: Sequence[AdaptationCase]) -> list[Volume]:
        pairs = [(case.record, case.label_hash) for case in cases]
        return self._trainer.prepare_stacks(self.reference, pairs)


def _balance(source: list[Volume], target: list[Volume]) -> list[Volume]:
    """Return both lists, with the shorter one repeated to make up about half."""
    shorter, longer = sorted((source, target), key=len)
    return longer + shorter * round(len(longer) / max(len(shorter), 1))


def _encode_label(volume: Volume, labels: Labels) -> Tensor:
    """Return logits that predict the label of `volume` with certainty."""
    classes = volume.read_classes().numpy()
    masks = [np.isin(classes, labels.get_class_indices(each)) for each in labels.structures]
    if not labels.regions:
        order = [0] if labels.instances else np.argsort([s.value for s in labels.structures])
        masks = [~np.any(masks, axis=0), *(masks[index] for index in order)]
    return torch.where(torch.from_numpy(np.stack(masks)), _LABEL_LOGIT, -_LABEL_LOGIT)
