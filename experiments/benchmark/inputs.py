"""The scans and models that the commands are timed on. Each is made on first use."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
from peer import datasets
from pydicom import Dataset, uid
from scipy import ndimage

import siteadapt
from siteadapt.planner.runtime.hashing import compute_digest

_TRAINING_MINUTES = 3
_CT_SPACING = (0.8, 0.8, 2.5)


@dataclass(frozen=True)
class Inputs:
    """A `scale` of 10 gives ten times the input of 1. With `is_smoke_test`, both are tiny."""

    data: Path
    work: Path
    ct_model: Path | None = None
    is_smoke_test: bool = False
    scale: int = 1

    def get_hippocampus(self, count: int) -> Path:
        """Return `count` times `scale` cases in nnU-Net's layout."""
        cases = datasets.list_hippocampus_cases(self.data)[: self._scale_count(count, 5)]
        write = partial(datasets.write_dataset, cases=cases, structures=["anterior", "posterior"])
        return self._make_once(
            f"raw/Dataset{len(cases):03}_Hippocampus", partial(write, held_out=())
        )

    def get_prostates(self) -> Path:
        """Return a site of scans that the prostate model has not seen, with shifted `masks`."""
        cases = [c for c in datasets.list_prostate_cases(self.data) if "RUNMC" not in c[0].parts]
        cases = cases[:: len(cases) // (count := self._scale_count(3, 3))][:count]

        def write_site(directory: Path) -> None:
            for image, label in cases:
                _copy_into(image, directory / "site" / "images")
                _copy_into(label, directory / "site" / "labels")
                mask = nibabel.load(_copy_into(label, directory / "masks"))
                shifted = np.roll(np.asanyarray(mask.dataobj), 3, axis=0)
                nibabel.Nifti1Image(shifted, mask.affine).to_filename(mask.get_filename())
                _write_dicom_series(image, directory / "dicom" / image.name.split(".")[0])

        return self._make_once(f"inputs/prostate-{count}", write_site)

    def get_images(self, site: str, count: int) -> Path:
        paths = sorted((self.data / site / "images").iterdir())[: self._scale_count(count, 1)]
        return self._make_once(
            f"inputs/{Path(site).name}-{len(paths)}",
            lambda directory: [_copy_into(path, directory) for path in paths],
        )

    def get_whole_ct(self, slice_count: int) -> Path:
        """Return an abdomen that is resampled and padded to 512 × 512 × `slice_count` × `scale`."""
        shape = (512, 512, self._scale_count(slice_count, 8))

        def write_scan(directory: Path) -> None:
            scan = nibabel.load(min((self.data / "abdomen/btcv_ct/images").iterdir()))
            array, steps = (
                np.asanyarray(scan.dataobj),
                np.divide(_CT_SPACING, scan.header.get_zooms()),
            )
            offset = (array.shape - steps * shape) / 2
            resampled = ndimage.affine_transform(
                array, steps, offset, shape, order=1, cval=array.min()
            )
            image = nibabel.Nifti1Image(resampled, scan.affine * [*steps, 1])
            image.to_filename(directory / "ct_0000.nii.gz")

        return self._make_once(f"inputs/ct-{shape[2]}", write_scan)

    def get_model(self, name: str) -> Path:
        """Return WORK/models/`name`. One with the prefix "nnunet-" is in nnU-Net's format."""
        path = self.work / "models" / name
        if name == "ct" and self.ct_model:
            return self.ct_model
        if name.endswith("-ct") and self.ct_model:
            path = path.with_name(f"{name}-{compute_digest(self.ct_model.resolve())[:8]}")
        if path.exists():
            return path
        train = partial(siteadapt.train_source, out=path, minutes=_TRAINING_MINUTES)
        match name.split("-"):
            case ["hippocampus"]:
                return train(self.data / "hippocampus")
            case ["planned"]:  # nnU-Net's plan for the hippocampus
                return train(self.data / "hippocampus", like_nnunet=True)
            case ["prostate"]:
                return train(self.data / "prostate/RUNMC")
            case ["nuclei"]:
                return train(self.data / "nuclei/fluo_256")
            case ["ct"]:
                return train(self.data / "abdomen/btcv_ct")
            case ["blended"]:
                target, source = self.data / "abdomen/chaos_t2", self.data / "abdomen/btcv_ct"
                model = self.get_model("ct")
                return siteadapt.adapt(
                    model, target, path, source=source, minutes=_TRAINING_MINUTES
                )
            case ["nnunet", original]:
                return siteadapt.export_nnunet(self.get_model(original), path)
            case ["imported", original]:
                return siteadapt.import_nnunet(self.get_model(f"nnunet-{original}"), path)
        raise ValueError(f"Unknown model name {name!r}")

    def _scale_count(self, count: int, smoke_count: int) -> int:
        return smoke_count if self.is_smoke_test else count * self.scale

    def _make_once(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.work / name
        if not path.exists():
            staging = self.work / "staging"
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            write(staging)
            path.parent.mkdir(exist_ok=True)
            staging.rename(path)
        return path


def _copy_into(path: Path, directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(path, directory / path.name)


def _write_dicom_series(path: Path, directory: Path) -> None:
    image = nibabel.load(path)
    array, affine = image.get_fdata(), np.diag([-1, -1, 1, 1]) @ image.affine
    pixels = np.interp(array, (array.min(), array.max()), (0, 4095)).astype(np.uint16)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    empty = "PatientBirthDate PatientSex StudyID StudyDate StudyTime AccessionNumber"
    elements = dict.fromkeys([*empty.split(), "ReferringPhysicianName"], "") | {
        f"{name}UID": uid.generate_uid()
        for name in ("StudyInstance", "SeriesInstance", "FrameOfReference")
    }
    directory.mkdir(parents=True)
    for index in range(array.shape[2]):
        dataset = Dataset()
        dataset.update(elements)
        dataset.PatientID, dataset.PatientName = directory.name, f"{directory.name}^"
        dataset.SOPClassUID, dataset.Modality = uid.MRImageStorage, "MR"
        dataset.SeriesNumber, dataset.InstanceNumber = 1, index + 1
        dataset.ImagePositionPatient = (affine @ [0, 0, index, 1])[:3].round(4).tolist()
        dataset.ImageOrientationPatient = (affine[:3, :2] / spacing[:2]).T.ravel().round(7).tolist()
        dataset.PixelSpacing = spacing[1::-1].round(6).tolist()
        dataset.SliceThickness = round(float(spacing[2]), 6)
        dataset.set_pixel_data(pixels[..., index].T.copy(), "MONOCHROME2", 12)
        dataset.save_as(directory / f"{index:03}.dcm", enforce_file_format=True)
