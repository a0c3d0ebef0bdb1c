"""Three synthetic sites, which image the same kind of anatomy with different scanners.

The task is a lobed gland with a darker core. It lies in a body, between a bright bladder and a
dark bowel, among vessels and muscles that have its intensity but not its shape.
"""

from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from nibabel import orientations
from scipy import ndimage
from scipy.spatial.transform import Rotation

from siteadapt.planner.io.scan import Array
from siteadapt.planner.runtime.atomic import stage_atomic_write

_AIR, _TISSUE, _FAT, _MUSCLE, _VESSEL, _BLADDER, _BOWEL, _GLAND, _CORE = range(9)
_FIELD_OF_VIEW = (72.0, 72.0, 60.0)  # millimetres along the RAS axes


@dataclass(frozen=True)
class Scanner:
    """The acquisition parameters of a site."""

    site: str
    spacing: tuple[float, float, float]
    orientation: str
    tissue_intensities: tuple[float, ...]  # of each tissue class, from air to the gland's core
    gain: float
    noise_sd: float
    bias_field_strength: float
    blur_sigma: float  # in voxels, within a slice
    coil_gain: float = 0.0  # the signal gain near an endorectal coil
    bright_spot_count: int = 0


SCANNERS = (
    Scanner(
        site="synthetic_source",
        spacing=(1.5, 1.5, 2.5),
        orientation="RAS",
        tissue_intensities=(0.0, 0.35, 0.80, 0.20, 0.65, 1.00, 0.10, 0.68, 0.55),
        gain=400.0,
        noise_sd=0.03,
        bias_field_strength=0.08,
        blur_sigma=0.4,
    ),
    Scanner(
        site="synthetic_target_coil",
        spacing=(1.35, 1.35, 3.0),
        orientation="LPS",
        tissue_intensities=(0.0, 0.28, 1.40, 0.16, 0.50, 1.30, 0.08, 0.52, 0.34),
        gain=1500.0,
        noise_sd=0.04,
        bias_field_strength=0.15,
        blur_sigma=0.4,
        coil_gain=1.8,
    ),
    Scanner(
        site="synthetic_target_noisy",
        spacing=(1.7, 1.7, 2.5),
        orientation="LAI",
        # Another sequence, whose contrast is the reverse of the source's.
        tissue_intensities=(0.0, 0.85, 0.35, 1.00, 0.52, 0.18, 1.10, 0.48, 0.62),
        gain=120.0,
        noise_sd=0.11,
        bias_field_strength=0.12,
        blur_sigma=0.5,
        bright_spot_count=6,
    ),
)


def generate_sites(directory: Path, *, case_count: int = 8, seed: int = 0) -> tuple[Path, ...]:
    """Write the labelled sites under `directory`, and return their paths, the source first."""
    for site_index, scanner in enumerate(SCANNERS):
        points, affine = _make_coordinate_grid(scanner)
        for case_index in range(case_count):
            rng = np.random.default_rng([seed, site_index, case_index])
            tissues = _generate_anatomy(points, rng)
            image = _simulate_acquisition(tissues, points, scanner, rng)
            label = np.isin(tissues, (_GLAND, _CORE)).astype(np.uint8)
            # Another seed gives other subjects, so it gives other names too.
            name = f"{scanner.site.rpartition('_')[2]}_{seed}{case_index + 1:02}.nii.gz"
            for subdirectory, array in (("images", image), ("labels", label)):
                _save_nifti(
                    directory / scanner.site / subdirectory / name,
                    array,
                    affine,
                    scanner.orientation,
                )
    return tuple(directory / scanner.site for scanner in SCANNERS)


def _make_coordinate_grid(scanner: Scanner) -> tuple[Array, Array]:
    """Return each voxel's position in RAS millimetres, and the affine of that grid."""
    spacing = np.array(scanner.spacing)
    shape = np.round(_FIELD_OF_VIEW / spacing).astype(int)
    origin = -spacing * (shape - 1) / 2
    points = np.moveaxis(np.indices(shape), 0, -1) * spacing + origin
    return points, nibabel.affines.from_matvec(np.diag(spacing), origin)


def _generate_anatomy(points: Array, rng: np.random.Generator) -> Array:
    """Return the tissue class at each point."""
    shape = points.shape[:-1]
    warped = points + 1.6 * np.stack([_generate_smooth_field(shape, 5, rng) for _ in range(3)], -1)

    def compute_ellipsoid_distance(
        centre: Array | tuple[float, ...], radii: Array | tuple[float, ...]
    ) -> Array:
        tilt = Rotation.from_rotvec(rng.normal(0, 0.15, 3)).as_matrix()
        return np.linalg.norm((warped - centre) @ tilt / radii, axis=-1)

    tissues = np.full(shape, _AIR, np.uint8)
    body = np.linalg.norm(warped[..., :2] / rng.uniform(33, 37, 2), axis=-1)
    tissues[body < 1] = _FAT
    tissues[body < 0.88] = _TISSUE

    centre = rng.uniform(-5, 5, 3)
    radii = rng.uniform((12, 10, 12), (18, 14, 18))
    for side in (-1, 1):
        tissues[compute_ellipsoid_distance((side * 25, rng.uniform(-6, 6), 0), (5, 13, 40)) < 1] = (
            _MUSCLE
        )
    for angle in rng.uniform(0, 2 * np.pi, 4):
        position = (24 * np.cos(angle), 24 * np.sin(angle), rng.uniform(-20, 20))
        width = rng.uniform(2.5, 4.5)
        tissues[compute_ellipsoid_distance(position, (width, width, rng.uniform(6, 30))) < 1] = (
            _VESSEL
        )
    bladder_centre = centre + np.array((0, 9, radii[2] + 5))
    tissues[compute_ellipsoid_distance(bladder_centre, rng.uniform(8, 14, 3)) < 1] = _BLADDER
    tissues[
        compute_ellipsoid_distance((centre[0], centre[1] - radii[1] - 6, 0), (6, 5, 60)) < 1
    ] = _BOWEL
    tissues[compute_ellipsoid_distance(centre, radii) < 1] = _GLAND
    core = compute_ellipsoid_distance(centre + np.array((0, 2, 0)), radii * rng.uniform(0.45, 0.7))
    tissues[(core < 1) & (tissues == _GLAND)] = _CORE
    return tissues


def _simulate_acquisition(
    tissues: Array, points: Array, scanner: Scanner, rng: np.random.Generator
) -> Array:
    shape = tissues.shape
    # The domain shift varies between the scans of a site, as in real data.
    severity = rng.uniform(0.5, 1.3)
    intensities = np.array(scanner.tissue_intensities) * rng.normal(
        1, 0.04, len(scanner.tissue_intensities)
    )
    image = intensities[tissues] * (1 + 0.07 * _generate_smooth_field(shape, 14, rng))
    for position in rng.uniform(-24, 24, (scanner.bright_spot_count, 3)):
        image += severity * 0.7 * _compute_gaussian(points - position, rng.uniform(2.5, 4))
    bowel = points[tissues == _BOWEL].mean(axis=0)
    image *= 1 + severity * scanner.coil_gain * _compute_gaussian((points - bowel)[..., :2], 10)
    image *= np.exp(severity * scanner.bias_field_strength * _generate_smooth_field(shape, 3, rng))
    image = ndimage.gaussian_filter(image, (scanner.blur_sigma, scanner.blur_sigma, 0.3))
    # An MR image is the magnitude of a complex signal, so its noise is Rician.
    real, imaginary = rng.normal(0, severity * scanner.noise_sd, (2, *shape))
    return np.round(scanner.gain * np.hypot(image + real, imaginary)).astype(np.int16)


def _compute_gaussian(offsets: Array, sigma: float) -> Array:
    return np.exp(-0.5 * np.square(offsets / sigma).sum(axis=-1))


def _generate_smooth_field(
    shape: tuple[int, ...], knot_count: int, rng: np.random.Generator
) -> Array:
    """Return a smooth field of unit variance, interpolated from `knot_count` values per axis."""
    coarse = rng.normal(size=(knot_count,) * 3)
    field = ndimage.zoom(coarse, np.array(shape) / knot_count, order=2, mode="nearest")
    return (field - field.mean()) / field.std()


def _save_nifti(path: Path, array: Array, affine: Array, orientation: str) -> None:
    image = nibabel.Nifti1Image(array, affine)
    image.header.set_xyzt_units("mm")
    transform = orientations.ornt_transform(
        orientations.io_orientation(affine), orientations.axcodes2ornt(tuple(orientation))
    )
    with stage_atomic_write(path) as temporary_path:
        nibabel.save(image.as_reoriented(transform), temporary_path)
