"""The aggregate statistics of the training scans that a model stores."""

from dataclasses import dataclass

from siteadapt.planner.planning.image_statistics import ImageStatistics
from siteadapt.planner.planning.intensity_units import ValueRange
from siteadapt.planner.planning.length_units import SpacingMetadata


@dataclass(frozen=True)
class SourceProfile:
    """Statistics of the source domain.

    `spacing` is the median spacing and `pixel_size` the median in-plane spacing in millimetres;
    each is None if no file declares one. `look` holds the median image statistics. `mask_like` and
    `colour` say whether the images resembled masks or were RGB; format 1 recorded neither.

    Per channel: `hounsfield`, and `value_ranges`, the median minimum and maximum.

    Per structure: `volumes` are medians in mm³ (pixels for 2D images) over the scans that contain
    it, and `presence` is the fraction of such scans. `single_piece` means one connected component,
    and `single_lobe` that it stays connected after erosion. `shares` are the volumes as fractions
    of the cropped scan, where known. `spreads` are the standard deviations of the log volume for a
    single component, and of the log fraction otherwise.
    """

    spacing: tuple[float, ...] | None
    hounsfield: tuple[bool, ...]
    volumes: tuple[float, ...]
    presence: tuple[float, ...]
    single_piece: tuple[bool, ...]
    single_lobe: tuple[bool, ...]
    shares: tuple[float, ...] = ()
    spreads: tuple[float, ...] = ()
    look: ImageStatistics | None = None
    value_ranges: tuple[ValueRange, ...] = ()
    pixel_size: tuple[float, ...] | None = None
    mask_like: bool | None = None
    colour: bool | None = None

    @property
    def lengths(self) -> SpacingMetadata:
        return SpacingMetadata(self.spacing, self.pixel_size)

    def get_value_ranges(self) -> tuple[ValueRange, ...]:
        """Return `value_ranges`, or for format 1 the 1st and 99th percentiles."""
        levels = self.look.levels if self.look else ()
        return self.value_ranges or tuple((low, high) for low, _, high in levels)

    @property
    def has_scattered_structures(self) -> bool:
        """Whether every scan has many components of each structure, as with vessels or nuclei."""
        return not any(self.single_piece) and min(self.presence) > 0.9

    def compute_expected_volumes(self, field_of_view: float) -> tuple[float, ...]:
        """Return each structure's expected volume in a scan whose volume is `field_of_view`.

        An organ has a fixed volume, whereas vessels or nuclei fill a fixed fraction.
        """
        return tuple(
            self.shares[index] * field_of_view
            if self.shares and not is_single_component
            else median_volume
            for index, (median_volume, is_single_component) in enumerate(
                zip(self.volumes, self.single_piece, strict=True)
            )
        )
