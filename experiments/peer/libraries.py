"""Do a command's job with a general library: libraries.py monai|simpleitk-read DIRECTORY"""

import sys
from pathlib import Path

import SimpleITK


def read_dicom_series(directory: Path) -> None:
    for series in (directory / "dicom").iterdir():
        SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)))


def compute_monai_metrics(directory: Path) -> None:
    import torch

    from siteadapt.planner.networks.monai_networks import import_monai

    metrics = import_monai().metrics
    for path in (directory / "masks").iterdir():
        images = SimpleITK.ReadImage([path, directory / "site" / "labels" / path.name])
        masks = torch.from_numpy(SimpleITK.GetArrayFromImage(images) > 0)[:, None, None]
        options = {"include_background": True, "spacing": images.GetSpacing()[2::-1]}
        metrics.compute_dice(*masks)
        metrics.compute_hausdorff_distance(*masks, percentile=95, **options)
        metrics.compute_average_surface_distance(*masks, symmetric=True, **options)
        metrics.compute_surface_dice(*masks, [2], use_subvoxels=True, **options)


if __name__ == "__main__":
    {"monai": compute_monai_metrics, "simpleitk-read": read_dicom_series}[sys.argv[1]](
        Path(sys.argv[2])
    )
