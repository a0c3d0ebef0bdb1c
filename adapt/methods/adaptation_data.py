"""The preprocessed source and target data that a method trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.inference.sliding_window import SlidingWindowInferer, count_tiles
from siteadapt.planner.networks.base import SegmentationNetwork
from siteadapt.planner.networks.build import Weights, load_network
from siteadapt.planner.planning.plan import InferenceConfig, Plan
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.preprocessing.volumes import Volume
from siteadapt.planner.reference.reference import Reference
from siteadapt.planner.runtime.device import Device
from siteadapt.planner.tasks.semantic import Task
from siteadapt.planner.tasks.task import make_task

_TEACHER_OVERLAP = 0.25  # half the default; the reference model supplies the context


@dataclass(frozen=True)
class ReferenceScan:
    """A target volume, with the reference model's `logits` on a grid that covers the same box."""

    volume: Volume
    logits: Tensor


@dataclass(frozen=True)
class ReferenceSite:
    """The unlabelled `scans` of a site that may be taught, and its `labelled` scans.

    The logits of a labelled scan encode its label. `confidence` is the reference's on `scans`.
    """

    scans: Sequence[ReferenceScan]
    confidence: float
    labelled: Sequence[ReferenceScan] = ()


@dataclass(frozen=True)
class AdaptationData:
    """The volumes of both domains, with the plan and labels of the network to adapt.

    `source` is empty in source-free mode. `sites` holds the unlabelled volumes of each target
    site. `labelled_target` is empty without `--use-labels`. `reference` and
    `reference_sites` are set for a method that `uses_reference`.
    """

    plan: Plan
    labels: Labels
    profile: SourceProfile | None
    source: Sequence[Volume]
    sites: Sequence[Sequence[Volume]]
    labelled_target: Sequence[Volume] = ()
    reference: Reference | None = None
    reference_sites: Sequence[ReferenceSite] = ()

    @property
    def task(self) -> Task:
        return make_task(self.plan, self.labels)

    @property
    def unlabelled(self) -> list[Volume]:
        """The unlabelled volumes of all target sites."""
        return [volume for site in self.sites for volume in site]

    @property
    def labelled(self) -> list[Volume]:
        """The source volumes, and the labelled target volumes repeated to make up about half."""
        if not self.labelled_target:
            return list(self.source)
        repeat_count = max(1, round(len(self.source) / len(self.labelled_target)))
        return [*self.source, *list(self.labelled_target) * repeat_count]

    @property
    def patch_count(self) -> int:
        """The approximate number of patches that the whole run trains on."""
        return 2 * self.plan.training.batch * self.plan.training.steps

    def make_inferer(self, network: SegmentationNetwork, device: Device) -> SlidingWindowInferer:
        """Return a sliding-window inferer that predicts whole volumes with `network`."""
        return SlidingWindowInferer([network], self._inference_plan, self.labels, device)

    def load_inferer(self, weights: Weights, device: Device) -> SlidingWindowInferer:
        """Like `make_inferer`, with a new network that has `weights`."""
        network = device.move_module(load_network(self.plan, self.labels, weights))
        return self.make_inferer(network, device)

    def count_tiles(self, volume: Volume) -> int:
        """Return the number of tiles that the inferer of `make_inferer` predicts for `volume`."""
        return count_tiles(volume.shape, self._inference_plan)

    @property
    def _inference_plan(self) -> Plan:
        return replace(self.plan, inference=InferenceConfig(overlap=_TEACHER_OVERLAP))
