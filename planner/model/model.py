"""A trained model in memory."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.model.calibration import Calibration
from siteadapt.planner.model.history import HistoryEvent
from siteadapt.planner.planning.plan import Plan, ReferenceFrame
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.reference.reference import Reference
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.hashing import compute_digest

if TYPE_CHECKING:
    from siteadapt.planner.networks.build import Weights
    from siteadapt.planner.planning.source import SourceDataset


@dataclass(frozen=True, eq=False)
class EnsembleMember:
    """One configuration with a network per fold. In a cascade, `previous` predicts its prior."""

    plan: Plan
    folds: tuple["Weights", ...]
    previous: Self | None = None

    def iterate_stages(self) -> Iterator[Self]:
        if self.previous:
            yield from self.previous.iterate_stages()
        yield self

    def compute_digest(self) -> str:
        """Return a hash of every stage's plan and weights."""
        hasher = hashlib.sha256()
        for stage in self.iterate_stages():
            hasher.update(compute_digest(stage.plan).encode())
            for weights in stage.folds:
                for name in sorted(weights):
                    hasher.update(weights[name].contiguous().numpy().data)
        return hasher.hexdigest()

    def fill_orientation(self, frame: ReferenceFrame | None) -> Self:
        """Return the member with the axes that its training scans were stored in."""
        plan = self.plan.fill_orientation(frame.stored_orientation if frame else None, frame)
        previous = self.previous and self.previous.fill_orientation(frame)
        return replace(self, plan=plan, previous=previous)


@dataclass(frozen=True, eq=False)
class Model:
    """An ensemble. Folds are averaged as logits, and members as probabilities.

    Of each group of label values in `keep_largest`, in order, only the largest component stays.
    `source` is None where the training scans were never seen, as after an import without them.
    `channels_named` is false where the training data named no channel, so `channels` was generated.
    """

    channels: tuple[str, ...]
    labels: Labels
    members: tuple[EnsembleMember, ...]
    history: tuple[HistoryEvent, ...]
    keep_largest: tuple[tuple[int, ...], ...] = ()
    source: SourceProfile | None = None
    calibration: Calibration | None = None
    channels_named: bool = True
    reference: Reference | None = None

    @property
    def stages(self) -> list[EnsembleMember]:
        """Every member's stages, with a cascade's first stage before its second."""
        return [stage for member in self.members for stage in member.iterate_stages()]

    @property
    def has_estimates(self) -> bool:
        """Whether the model can estimate the Dice of its masks, and not only rank them."""
        return bool(self.calibration or (self.reference and self.reference.is_available()))

    def list_export_losses(self) -> list[str]:
        """Return a warning for each part of the model's prediction that no export holds."""
        losses = []
        if self.reference and self.reference.blend:
            losses.append(
                "The export holds only the U-Net. `siteadapt predict` also blends in the reference "
                f"model, with weight {self.reference.blend.weight:.2f}, so the export's masks "
                "differ and are usually less accurate. Evaluate them before you use them."
            )
        if side := self.members[0].plan.preprocessing.image_side:
            losses.append(
                f"`siteadapt predict` scales each image to the area of {side:.0f} × {side:.0f} "
                "pixels, and the export does not. Resize the images first."
            )
        return losses

    def attach_source(self, source: "SourceDataset") -> Self:
        """Return an imported model with the orientation and the profile of its training scans."""
        if (actual := len(source.contents.channel_names)) != len(self.channels):
            raise InputError(
                source.inspection.dataset.root,
                f"has other channels than the model: {actual}, not {len(self.channels)}",
                "Give the data set that the model was trained on",
            )
        members = tuple(
            member.fill_orientation(source.fingerprint.frame) for member in self.members
        )
        return replace(self, members=members, source=source.profile)

    def record_parent(self, checksum: str) -> Self:
        """Return the model with `checksum` as the parent of its last event."""
        *earlier_events, event = self.history
        return replace(self, history=(*earlier_events, replace(event, parents=(checksum,))))

    def get_scan_role(self, content_hash: str) -> str:
        """Return "trained", "adapted" or "unseen"."""
        return self._scan_roles.get(content_hash, "unseen")

    @cached_property
    def _scan_roles(self) -> dict[str, str]:
        adapted = {item: "adapted" for event in self.history for item in event.adapted}
        return adapted | {item: "trained" for event in self.history for item in event.trained}
