"""An image or mask in memory: an array with its affine."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Storage:
    """The properties of a file that affect how its channels and its label are interpreted."""

    # The checksum in the provenance tag, whether or not it still matches.
    checksum: int | None = None
    # The orientation tag that has been applied to the array.
    exif_orientation: int = 1
    # The last channel is marked as alpha: on purpose, or perhaps by a TIFF writer's default.
    alpha: Literal["declared", "default"] | None = None
    has_unnamed_axes: bool = False
    # The slice indices in the order of DICOM's instance numbers, if that is not the array's.
    instance_order: tuple[int, ...] | None = None
    # The header states no origin or direction, so the affine has ITK's defaults.
    has_default_origin: bool = False
    # Affines that other programs read from the same header, and so give to labels.
    alternative_affines: tuple[Array, ...] = ()
    # The fractional slice index of each slice of a DICOM series that has been resampled.
    source_slice_indices: tuple[float, ...] | None = None


@dataclass(frozen=True, eq=False)
class Scan:
    """An image or a mask.

    `array` is (channel, slice, row, column) as the file stores it: the reverse of NIfTI's axes,
    and nnU-Net's order. A 2D image has one slice. `affine` takes (slice, row, column) to RAS
    millimetres. Where the file states no position (PNG, JPEG, TIFF), `has_position` is false, the
    affine only scales, and the scan is never reoriented. `pixel_size` is the height and width of a
    pixel in millimetres, where a 2D image without a position states a real one.
    `is_unedited_output` is true for a mask that siteadapt wrote and whose voxels are unchanged.
    """

    array: Array
    affine: Array
    has_position: bool = True
    pixel_size: tuple[float, ...] | None = None
    is_unedited_output: bool = False
    storage: Storage = Storage()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @property
    def orientation(self) -> str | None:
        """The axis codes of slices, rows and columns, such as "SPL" for an axial DICOM series."""
        return "".join(orientations.aff2axcodes(self.affine)) if self.has_position else None

    def replace_array(self, array: Array) -> Self:
        return replace(self, array=array)

    def to_orientation(self, orientation: str | None) -> Self:
        """Return a view in another storage order, with unchanged world coordinates."""
        if orientation is None or self.orientation in (None, orientation):
            return self
        transform = orientations.ornt_transform(
            orientations.io_orientation(self.affine), orientations.axcodes2ornt(tuple(orientation))
        )
        array = orientations.apply_orientation(np.moveaxis(self.array, 0, -1), transform)
        affine = self.affine @ orientations.inv_ornt_aff(transform, self.shape)
        return replace(self, array=np.moveaxis(array, -1, 0), affine=affine)
