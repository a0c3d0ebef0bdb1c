"""The numbers that govern the reference model, and the decisions that rest on it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReferenceSettings:
    """docs/adaptation.md explains each value."""

    # The reference's weight is 0.73 if its held-out Dice exceeds the U-Net's by this.
    weight_dice_scale: float = 0.25
    # `predict` blends in a source model's reference if that adds this much held-out Dice.
    min_blend_gain: float = 0.03
    # `predict` blends in an adapted model's reference from this weight.
    min_blend_weight: float = 0.3
    # The agreement of correct labels with a reference that has no held-out scans.
    default_label_agreement: float = 0.8
    # Its confidence on those scans, likewise.
    default_confidence: float = 0.95
    # At a new site, correct labels lose this much agreement per unit of lost confidence.
    agreement_per_confidence: float = 2.0
    # The source U-Net corroborates the reference from this fraction of the labels' agreement.
    min_corroboration: float = 0.5
    # Each transform of an input correction must add this much agreement.
    min_correction_gain: float = 0.02
    # The corrected source U-Net teaches for at least this fraction of the run.
    source_teacher_fraction: float = 0.4
    # A voxel is left out of the loss below this logit margin, a confidence of 0.7.
    min_margin: float = 0.85
    # A component's strength is measured on this fraction of the structure's volume.
    core_fraction: float = 0.1
    # A component with this fraction of the highest strength is kept too.
    tie_ratio: float = 0.9
    # A scan may lack a structure unless this fraction of the source's scans have it.
    min_required_presence: float = 0.9
    # A self-trained head keeps this fraction of its change, and so does a U-Net that could forget
    # an earlier site.
    update_fraction: float = 0.5
    # The paired test is one-sided at 90%.
    test_z_score: float = 1.28
    # The standard deviation of per-subject gains that the test assumes without data.
    prior_gain_std: float = 0.05
    # The verdict "helped" needs this gain in agreement.
    min_helped_gain: float = 0.03
    # The range of Dice per unit of agreement. The reference's own errors lower any agreement.
    estimate_slopes: tuple[float, float] = (1.1, 1.5)
    # An estimate's standard error is the first value plus the second times (1 - estimate).
    estimate_error: tuple[float, float] = (0.06, 0.25)
    # It grows by this factor if the reference is not independent, or was not corroborated.
    unconfirmed_error_factor: float = 2.0


SETTINGS = ReferenceSettings()
