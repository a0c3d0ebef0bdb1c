"""Running one member of a model on a scan."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
from torch import Tensor, nn

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.inference.sliding_window import SlidingWindowInferer
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.model.model import EnsembleMember
from siteadapt.planner.networks.build import load_network
from siteadapt.planner.preprocessing.spatial_transform import SpatialTransform
from siteadapt.planner.reference.agreement import blend_logits
from siteadapt.planner.reference.inference import ReferencePredictor
from siteadapt.planner.reference.reference import Reference
from siteadapt.planner.runtime.device import Device
from siteadapt.planner.tasks.decode import compute_probabilities


class Segmenter:
    """Predicts on the scan's own grid, with background outside its non-zero bounding box.

    The blend of `reference`, if it has one, counts in every prediction.
    """

    def __init__(
        self,
        member: EnsembleMember,
        labels: Labels,
        device: Device,
        reference: Reference | None = None,
    ) -> None:
        self.plan, self.labels = member.plan, labels
        self._blend = None
        if reference and (blend := reference.blend):
            self._blend = ReferencePredictor(reference, labels, device, blend.head), blend.weight
        networks = [
            device.move_module(load_network(self.plan, labels, fold)) for fold in member.folds
        ]
        self.inferer = SlidingWindowInferer(networks, self.plan, labels, device)
        # One instance for each use, since each holds the state of a precision check.
        self._get_inferer = cache(partial(replace, self.inferer))
        self._previous = Segmenter(member.previous, labels, device) if member.previous else None

    @property
    def networks(self) -> tuple[nn.Module, ...]:
        """The network of each fold, after those of a cascade's previous stage."""
        return (*(self._previous.networks if self._previous else ()), *self.inferer.networks)

    def count_workers(self) -> int:
        """Return the number of threads that may predict at once."""
        count = self.inferer.count_workers()
        return min(count, self._previous.count_workers()) if self._previous else count

    def predict_logits(
        self, image: Scan, name: str, is_for_mask: bool = False
    ) -> tuple[SpatialTransform, Iterator[Tensor]]:
        """Return the transform, and the logits of its `get_streaming_view` in slabs.

        With `is_for_mask`, they may only be decoded; see `SlidingWindowInferer`.
        """
        transform, network_input, prior = self.preprocess_scan(image, name)
        inferer = self._get_inferer(
            is_streamed_by_rows=transform.is_streamed_by_rows,
            is_for_mask=is_for_mask and not self._blend,
        )
        if transform.is_streamed_by_rows:
            slabs = inferer.predict_logits(network_input.transpose(1, 2))
        else:
            slabs = inferer.predict_logits(network_input, prior)
        if self._blend:
            predictor, weight = self._blend
            logits = predictor.predict_scan(image, transform)
            axis = 2 if transform.is_streamed_by_rows else 1
            shape = network_input.transpose(1, axis).shape[1:]
            slabs = blend_logits(slabs, logits.transpose(1, axis), shape, weight)
        return transform, transform.resize_slabs_to_scan(slabs)

    def predict_classes(self, image: Scan, name: str) -> Scan:
        """Return the decoded logits: class indices, or instance ids."""
        return self.prepare_prediction(image, name)()

    def prepare_prediction(self, image: Scan, name: str) -> Callable[[], Scan]:
        """Preprocess `image`, and return a function that completes `predict_classes` without it."""
        mask = image.replace_array(np.zeros((1, *image.shape), self.inferer.task.mask_dtype))
        transform, slabs = self.predict_logits(image, name, is_for_mask=True)

        def finish_prediction() -> Scan:
            self.inferer.task.decode_logits(
                slabs, transform.get_streaming_view(mask)[0], transform.streaming_spacing
            )
            return mask

        return finish_prediction

    def predict_probabilities(self, image: Scan, name: str) -> Array:
        probabilities = np.zeros((self.labels.output_channel_count, *image.shape), np.float32)
        probabilities[0] = not self.labels.regions
        transform, slabs = self.predict_logits(image, name)
        remaining = transform.get_streaming_view(image.replace_array(probabilities))
        for slab in slabs:
            remaining[:, : slab.shape[1]] = compute_probabilities(slab, self.labels).numpy()
            remaining = remaining[:, slab.shape[1] :]
        return probabilities

    def preprocess_scan(
        self, image: Scan, name: str
    ) -> tuple[SpatialTransform, Tensor, Tensor | None]:
        """Return the transform, the image on the network's grid, and a cascade's prior."""
        transform = SpatialTransform.from_scan(image, self.plan.preprocessing, name)
        prior = None
        if self._previous:
            prior = transform.transform_classes(self._previous.predict_classes(image, name))
        return transform, transform.transform_image(image), prior
