"""A fitted reference model, as data."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import PositiveFloat, PositiveInt

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.reference.settings import SETTINGS
from siteadapt.planner.reference.weights_file import PRETRAINED_ENCODER, find_encoder_file

if TYPE_CHECKING:
    from siteadapt.planner.networks.build import Weights
    from siteadapt.planner.reference.head import Head


@dataclass(frozen=True)
class StackGeometry:
    """How scans are scaled for the encoder.

    The median slice has `side` squared pixels of `pixel_size`. Without `pixel_size`, every image is
    scaled to that many pixels, which removes differences in resolution. Slices are encoded about
    `slice_spacing` apart. The head predicts `upsampling` cells along each side of a token.
    """

    side: PositiveInt
    pixel_size: PositiveFloat | None
    slice_spacing: PositiveFloat
    upsampling: PositiveInt


@dataclass(frozen=True)
class HoldoutScores:
    """Means over source scans that neither network had been trained on.

    `label_agreement` is the agreement of the true labels with the reference, and `confidence` that
    of the reference's own masks.
    """

    label_agreement: float
    reference_dice: float
    network_dice: float
    confidence: float = SETTINGS.default_confidence


@dataclass(frozen=True, eq=False)
class Blend:
    """A head whose logits count with `weight` in the model's predictions."""

    head: "Weights"
    weight: float


@dataclass(frozen=True, eq=False)
class Reference:
    """`head` validates masks. Unless it `is_independent`, it was fitted on the model's own masks.

    In an adapted model, `corroboration` is the lowest agreement that the source U-Net reached with
    `head` at a target site, before either had learnt from the other.
    `encoder_path` is the file of the pretrained weights, where it is already known.
    `origin` is the checksum of the first saved head from which both heads descend.
    """

    encoder: str
    geometry: StackGeometry
    head: "Weights"
    is_independent: bool = True
    holdout: HoldoutScores | None = None
    blend: Blend | None = None
    corroboration: float | None = None
    encoder_path: Path | None = None
    origin: str | None = None

    @property
    def label_agreement(self) -> float:
        """The agreement that correct masks reach. A higher one only imitates the reference."""
        return self.holdout.label_agreement if self.holdout else SETTINGS.default_label_agreement

    @property
    def weight(self) -> float:
        """The reference's weight beside the U-Net, from their held-out Dice."""
        lead = self.holdout.reference_dice - self.holdout.network_dice if self.holdout else 0
        return _convert_lead_to_weight(lead)

    def compute_site_weight(self, agreement: float, confidence: float) -> float:
        """Return `weight` at a site, from the Dice that each network is expected to have there.

        The reference's falls with its `confidence`, and the U-Net's with its `agreement`.
        """
        holdout, label_agreement = self.holdout, self.estimate_label_agreement(confidence)
        reference_dice = holdout.reference_dice if holdout else self.label_agreement
        network_dice = holdout.network_dice if holdout else self.label_agreement
        reference_dice -= self.label_agreement - label_agreement
        if agreement < label_agreement:
            network_dice *= agreement / label_agreement
        return _convert_lead_to_weight(reference_dice - network_dice)

    @property
    def is_weak(self) -> bool:
        """Whether even correct labels agree too little with it to estimate Dice from agreement."""
        network_dice = self.holdout.network_dice if self.holdout else 0
        return self.label_agreement * SETTINGS.estimate_slopes[1] < network_dice

    def estimate_label_agreement(self, confidence: float) -> float:
        """Return `label_agreement` for a site at which the reference has `confidence`."""
        home = self.holdout.confidence if self.holdout else SETTINGS.default_confidence
        loss = SETTINGS.agreement_per_confidence * max(0, home - confidence)
        return max(0, self.label_agreement - loss)

    def is_corroborated(self, agreement: float) -> bool:
        """Return whether a U-Net with `agreement` finds the same structures as the reference."""
        return agreement >= SETTINGS.min_corroboration * self.label_agreement

    def find_encoder_path(self) -> Path | None:
        if self.encoder != PRETRAINED_ENCODER:
            return None
        return self.encoder_path or find_encoder_file()

    def is_available(self) -> bool:
        """Return whether the encoder can be loaded on this machine."""
        return self.encoder != PRETRAINED_ENCODER or self.find_encoder_path() is not None


def _convert_lead_to_weight(lead: float) -> float:
    return 1 / (1 + math.exp(-lead / SETTINGS.weight_dice_scale))


def build_head(encoder: str, geometry: StackGeometry, labels: Labels) -> "Head":
    from siteadapt.planner.reference.encoders import ENCODERS
    from siteadapt.planner.reference.head import Head

    return Head(ENCODERS[encoder].channel_count, labels.output_channel_count, geometry.upsampling)
