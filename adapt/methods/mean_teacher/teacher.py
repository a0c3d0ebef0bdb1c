"""The teacher, which pseudo-labels whole target scans in rounds.

It blends a U-Net with the reference model, whose errors differ. At a site that needs an input
correction, that U-Net is the frozen source model until the EMA agrees better with the reference.
The student only trains on uncorrected scans, so the adapted model needs no correction.
"""

import logging
import math
import time
from dataclasses import dataclass, field, replace
from itertools import accumulate, batched, compress

import numpy as np
import torch
from torch import Tensor

from siteadapt.adaptation.methods.adaptation_data import AdaptationData, ReferenceSite
from siteadapt.adaptation.methods.mean_teacher.correction import (
    INTENSITY_TRANSFORMS,
    NO_CORRECTION,
    AgreementProbe,
    Correction,
    choose_correction,
    choose_scan_zoom,
)
from siteadapt.adaptation.methods.mean_teacher.pseudo_labels import make_pseudo_label
from siteadapt.planner.inference.sliding_window import SlidingWindowInferer
from siteadapt.planner.networks.build import Weights, copy_weights
from siteadapt.planner.preprocessing.cache import Tensors
from siteadapt.planner.preprocessing.volumes import Volume, make_label_tensors
from siteadapt.planner.reference.settings import SETTINGS
from siteadapt.planner.runtime.time_budget import (
    MAX_LABELLING_TIME_FRACTION,
    MAX_SEARCH_TIME_FRACTION,
    PSEUDO_LABEL_TILES_PER_PATCH,
    SEARCH_TILES_PER_PATCH,
)
from siteadapt.planner.training.method import StepContext, make_frozen_copy

log = logging.getLogger(__name__)

_MAX_ROUNDS = 12
_MIN_SCANS_PER_ROUND = 6
_MAX_VOXELS = 2**29  # of pseudo-labels held in memory


@dataclass
class TeacherState:
    """The state from which a resumed run recomputes the pseudo-labels of its current round.

    `corrections` has an entry per site, and `agreements` the source U-Net's under it.
    """

    round_index: int = -1
    round_weights: Weights = field(default_factory=dict)
    source_weights: Weights = field(default_factory=dict)
    corrections: list[Correction] = field(default_factory=list)
    agreements: list[float] = field(default_factory=list)
    min_zoom: Tensor = field(default_factory=lambda: torch.tensor(1.0))

    def to_tensors(self) -> dict[str, Tensor]:
        rows = [
            [correction.zoom, *(n in correction.intensity_transforms for n in INTENSITY_TRANSFORMS)]
            for correction in self.corrections
        ]
        return {
            "round": torch.tensor(self.round_index),
            "corrections": torch.tensor(rows, dtype=torch.float64),
            "agreements": torch.tensor(self.agreements, dtype=torch.float64),
            "least_zoom": self.min_zoom,
            **{f"teacher.{name}": tensor for name, tensor in self.round_weights.items()},
            **{f"first.{name}": tensor for name, tensor in self.source_weights.items()},
        }

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Restore the result of `to_tensors`. Format 1 has no agreements, so they are measured."""
        self.round_index = int(tensors["round"])
        self.min_zoom = tensors.get("least_zoom", self.min_zoom)
        self.round_weights = _select_by_prefix(tensors, "teacher.")
        self.source_weights = _select_by_prefix(tensors, "first.")
        self.agreements = tensors.get("agreements", torch.empty(0)).tolist()
        self.corrections = [
            Correction(frozenset(compress(INTENSITY_TRANSFORMS, flags)), zoom)
            for zoom, *flags in tensors["corrections"].tolist()
        ]


def _select_by_prefix(tensors: dict[str, Tensor], prefix: str) -> Weights:
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}


def compute_reference_weight(data: AdaptationData, site: ReferenceSite, agreement: float) -> float:
    """Return the reference's weight beside a U-Net that reaches `agreement` with it.

    A reference that learnt from the U-Net has nothing to teach it. It cannot separate instances,
    so for them it counts only as far as it is the better network.
    """
    if not (data.reference and data.reference.is_independent):
        return 0.0
    weight = data.reference.compute_site_weight(agreement, site.confidence)
    return max(0, 2 * weight - 1) if data.labels.instances else weight


def make_site_probe(site: ReferenceSite, data: AdaptationData) -> AgreementProbe:
    """Return a probe of the site's labelled scans or, without any, of its unlabelled ones."""
    return AgreementProbe(site.labelled or site.scans, data.profile)


def _measure_time_fraction(step: StepContext, start_time: float) -> float:
    """Return rank zero's time since `start_time` as a fraction of the run; 0 with --steps."""
    seconds = step.process_group.run_on_rank_zero(lambda: time.monotonic() - start_time)
    return seconds / step.training_seconds


@dataclass(frozen=True)
class _SiteTeacher:
    """The U-Net that teaches a site in one round, and the reference's weight beside it."""

    inferer: SlidingWindowInferer
    is_corrected: bool
    weight: float


class Teacher:
    """Maintains `volumes`, the target volumes that have a pseudo-label in this round.

    The rounds are planned from tile counts, which omit the work on the CPU. A timed run therefore
    also measures them: a round ends when its time is used, and a slow round postpones the next.
    """

    def __init__(self, data: AdaptationData, use_correction: bool, use_filtering: bool) -> None:
        self._data, self._use_correction, self._use_filtering = data, use_correction, use_filtering
        sites = data.reference_sites
        self._scans = [(index, scan) for index, site in enumerate(sites) for scan in site.scans]
        self._probes = [make_site_probe(site, data) for site in sites]
        self._scan_corrections: dict[int, Correction] = {}
        self._labelled_round: int | None = None
        self._next_round_progress = 0.0
        self._next_scan_offset: int | None = None  # set in timed runs only
        self._source_inferer: SlidingWindowInferer | None = None
        self.state = TeacherState()
        self.volumes: list[Volume] = []
        self.plausible_fraction = 0.0

        scan_count = len(self._scans)
        tiles_per_scan = np.mean([data.count_tiles(scan.volume) for _, scan in self._scans])
        scan_budget = PSEUDO_LABEL_TILES_PER_PATCH * data.patch_count / tiles_per_scan
        # Fewer rounds are better than rounds of so few scans that the student overfits.
        min_scans = min(scan_count, _MIN_SCANS_PER_ROUND)
        self._round_count = int(np.clip(scan_budget / min_scans, 1, _MAX_ROUNDS))
        self._scans_per_round = int(np.clip(scan_budget / self._round_count, 1, scan_count))
        self._scan_order = np.random.default_rng(0).permutation(scan_count)

    def update_pseudo_labels(self, step: StepContext) -> None:
        """Pseudo-label the next scans, if a round starts or resumes at `step`."""
        state, round_index = self.state, int(step.progress * self._round_count)
        if round_index == self._labelled_round or step.progress < self._next_round_progress:
            return
        if self._source_inferer is None:
            self._source_inferer = self._prepare_source_teacher(step)
        if state.round_index != round_index:
            state.round_index, state.round_weights = round_index, copy_weights(step.ema_network)
        start_time = time.monotonic()
        network = make_frozen_copy(step.ema_network, state.round_weights)
        inferer = self._data.make_inferer(network, step.device)
        # Every other round flips the input, so that the rounds' errors are less correlated.
        flip_axes = inferer.plan.training.mirror_axes if round_index % 2 else ()
        inferer = replace(inferer, flip_axes=flip_axes)
        teachers = [
            self._choose_site_teacher(index, inferer, round_index / self._round_count)
            for index in range(len(self._probes))
        ]
        results = self._label_round_scans(step, round_index, teachers, start_time)
        self._labelled_round, self.volumes = round_index, []
        for index, result in results.items():
            if result:
                state.min_zoom = state.min_zoom.clamp(max=result[1])
                self.volumes.append(replace(self._scans[index][1].volume, pseudo_labels=result[0]))
        self.plausible_fraction = len(self.volumes) / len(results)
        self._schedule_next_round(step, round_index, _measure_time_fraction(step, start_time))
        if math.isinf(self._next_round_progress) and self.plausible_fraction < 0.5:
            log.warning(
                "The pseudo-labels of %d of %d target scans are empty and were not used. "
                "Inspect the masks; labelling a few scans for --use-labels may help.",
                len(results) - len(self.volumes),
                len(results),
            )

    def _label_round_scans(
        self, step: StepContext, round_index: int, teachers: list[_SiteTeacher], start_time: float
    ) -> dict[int, tuple[Tensors, float] | None]:
        """Return the result of `_label_scan` by scan index, for the scans that time allows."""
        is_timed, group = math.isfinite(step.training_seconds), step.process_group
        offset = self._next_scan_offset or round_index * self._scans_per_round
        indices = self._select_round_scans(offset)
        results: dict[int, tuple[Tensors, float] | None] = {}
        for batch in batched(indices, group.world_size if is_timed else len(indices)):
            labels = group.map_items(
                lambda index: self._label_scan(index, teachers[self._scans[index][0]]), batch
            )
            results.update(zip(batch, labels, strict=True))
            # A round that is too small may use the time of all rounds.
            divisor = self._round_count if len(results) >= _MIN_SCANS_PER_ROUND else 1
            if _measure_time_fraction(step, start_time) >= MAX_LABELLING_TIME_FRACTION / divisor:
                break
        if is_timed:
            self._next_scan_offset = offset + len(results)
        return results

    def _schedule_next_round(self, step: StepContext, round_index: int, duration: float) -> None:
        """Set the earliest progress of the next round. `duration` is a fraction of the run."""
        earliest = step.progress + duration / MAX_LABELLING_TIME_FRACTION
        planned = (round_index + 1) / self._round_count
        # A round is useless unless training on it lasts at least as long as labelling.
        is_last = max(earliest, planned) + 2 * duration >= 1
        self._next_round_progress = math.inf if is_last else earliest

    def _prepare_source_teacher(self, step: StepContext) -> SlidingWindowInferer:
        """Return the frozen source U-Net, and choose the corrections unless they were restored."""
        data, state = self._data, self.state
        state.source_weights = state.source_weights or copy_weights(step.ema_network)
        network = make_frozen_copy(step.ema_network, state.source_weights)
        inferer = data.make_inferer(network, step.device)
        if state.agreements:
            return inferer
        tile_budget = SEARCH_TILES_PER_PATCH * data.patch_count / len(self._probes)
        max_seconds = MAX_SEARCH_TIME_FRACTION * step.training_seconds / len(self._probes)

        def choose_site_correction(probe: AgreementProbe) -> tuple[Correction, float]:
            if self._use_correction:
                return choose_correction(inferer, probe, tile_budget, max_seconds)
            return NO_CORRECTION, probe.limit_tiles(0, data.plan).compute_agreement(inferer)

        results = step.process_group.map_items(choose_site_correction, self._probes)
        state.corrections = [correction for correction, _ in results]
        state.agreements = [agreement for _, agreement in results]
        for number, (correction, agreement) in enumerate(results, 1):
            site = f"target site {number}" if len(results) > 1 else "the target"
            message = "Input correction for the first pseudo-labels of %s: %s (agreement %.2f)."
            log.info(message, site, correction, agreement)
        return inferer

    def _choose_site_teacher(
        self, site_index: int, ema_inferer: SlidingWindowInferer, progress: float
    ) -> _SiteTeacher:
        assert self._source_inferer is not None
        agreement = self.state.agreements[site_index]
        is_corrected = bool(self.state.corrections[site_index])
        if progress >= SETTINGS.source_teacher_fraction:
            probe = self._probes[site_index].limit_tiles(0, self._data.plan)
            ema_agreement = probe.compute_agreement(ema_inferer)
            is_corrected &= agreement > ema_agreement + SETTINGS.min_correction_gain
            agreement = agreement if is_corrected else ema_agreement
        weight = compute_reference_weight(
            self._data, self._data.reference_sites[site_index], agreement
        )
        inferer = self._source_inferer if is_corrected else ema_inferer
        return _SiteTeacher(inferer, is_corrected, weight)

    def _select_round_scans(self, offset: int) -> list[int]:
        indices = np.roll(self._scan_order, -offset)[: self._scans_per_round]
        voxel_totals = accumulate(np.prod(self._scans[index][1].volume.shape) for index in indices)
        return indices[: max(1, sum(total <= _MAX_VOXELS for total in voxel_totals))].tolist()

    def _choose_scan_correction(self, scan_index: int) -> Correction:
        """Return the site's correction, with the scan's own zoom if the task can detect scale.

        The images of one site may mix magnifications.
        """
        assert self._source_inferer is not None
        site_index, scan = self._scans[scan_index]
        correction, corrections = self.state.corrections[site_index], self._scan_corrections
        if correction and self._data.task.can_detect_scale and scan_index not in corrections:
            probe = AgreementProbe([scan], self._data.profile)
            corrections[scan_index] = choose_scan_zoom(self._source_inferer, probe, correction)
        return corrections.get(scan_index, correction)

    def _label_scan(self, scan_index: int, teacher: _SiteTeacher) -> tuple[Tensors, float] | None:
        """Return a scan's pseudo-label and zoom, or None if the pseudo-label is implausible."""
        scan, correction = self._scans[scan_index][1], self._choose_scan_correction(scan_index)
        slabs = (correction if teacher.is_corrected else NO_CORRECTION).predict_logits(
            teacher.inferer, scan.volume.read_image(), scan.volume.read_prior_classes()
        )
        label = make_pseudo_label(
            slabs, scan, teacher.weight, self._data, correction.zoom, self._use_filtering
        )
        if label is None:
            return None
        # Patches also centre on corrected voxels, where the student has the most to learn.
        tensors = make_label_tensors(label.classes, self._data.labels, label.corrected_indices)
        return tensors, correction.zoom
