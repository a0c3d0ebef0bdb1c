"""Out-of-fold masks of every candidate: each configuration, and each pair of them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations

import torch

from siteadapt.planner.data.loading import load_case
from siteadapt.planner.inference.ensemble import predict_ensemble_classes
from siteadapt.planner.inference.segmenter import Segmenter
from siteadapt.planner.io.scan import Array
from siteadapt.planner.model.model import EnsembleMember
from siteadapt.planner.planning.source import SourceDataset
from siteadapt.planner.preprocessing.cache import Cache, Tensors
from siteadapt.planner.preprocessing.input_spec import InputSpec
from siteadapt.planner.preprocessing.volumes import CachedTensors
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.progress import track_progress
from siteadapt.planner.training.loop import Trainer

Candidate = tuple[str, ...]
_GROUND_TRUTH_KEY = "truth"


def list_candidates(configurations: Sequence[str]) -> list[Candidate]:
    return [*combinations(configurations, 1), *combinations(configurations, 2)]


class CrossValidation:
    """Predicts the validation cases into the cache, on each scan's own grid."""

    def __init__(self, source: SourceDataset, cache: Cache, trainer: Trainer) -> None:
        self._source, self._cache = source, cache
        self._device, self._time_budget = trainer.device, trainer.time_budget
        self._scratch_directory = trainer.workspace.scratch_directory
        self._cases: list[CachedTensors] = []
        # Until a fold is timed, estimate from the time that reading took.
        self._seconds_per_case = 2 * self._time_budget.get_elapsed_seconds() / source.contents.cases

    def estimate_remaining_seconds(self, case_count: int) -> float:
        """Estimate the time to predict the rest of `case_count` cases, and to score them all."""
        return self._seconds_per_case * (case_count - len(self._cases) + 0.1 * case_count)

    def add_fold(self, members: Mapping[str, EnsembleMember], indices: Sequence[int]) -> None:
        start_seconds = self._time_budget.get_elapsed_seconds()
        labels = self._source.contents.labels
        segmenters = {
            name: Segmenter(member, labels, self._device) for name, member in members.items()
        }
        digests = [member.compute_digest() for member in members.values()]
        for index in track_progress(indices, "Validating"):
            key = [
                self._source.get_case_identity(index),
                self._source.inspection.records[index].orientation,
            ]
            predict = partial(self._predict_case, index, segmenters)
            self._cases.append(CachedTensors(self._cache, [key, labels, digests], predict))
        if indices:
            # A resumed run finds the masks in the cache, so it reuses the first timing_path.
            timing_path = self._scratch_directory / f"seconds-for-{len(self._cases)}"
            if not timing_path.exists():
                write_atomically(
                    timing_path, str(self._time_budget.get_elapsed_seconds() - start_seconds)
                )
            self._seconds_per_case = float(timing_path.read_text("ascii")) / len(indices)

    def iterate_masks(self, candidate: Candidate) -> Iterator[tuple[Array, Array]]:
        """Yield each case's predicted and reference class indices."""
        for case in self._cases:
            yield (
                case.read_tensor("+".join(candidate)).numpy(),
                case.read_tensor(_GROUND_TRUTH_KEY).numpy(),
            )

    def _predict_case(self, index: int, segmenters: Mapping[str, Segmenter]) -> Tensors:
        labels = self._source.contents.labels
        loaded = load_case(self._source.inspection.records[index].case, with_label=True)
        assert loaded.label is not None
        members, name = list(segmenters.values()), loaded.case.name
        images = [
            InputSpec.from_plan(member.plan, self._source.profile).conform_scan(loaded.image, name)
            for member in members
        ]
        candidates = list_candidates(list(segmenters))
        ensemble_weights = [
            [(key in candidate) / len(candidate) for key in segmenters] for candidate in candidates
        ]
        predicted = predict_ensemble_classes(members, images, ensemble_weights, name)
        masks = dict(zip(map("+".join, candidates), predicted, strict=True))
        masks[_GROUND_TRUTH_KEY] = labels.encode_mask(loaded.label.array[0])
        return {key: torch.from_numpy(mask) for key, mask in masks.items()}
