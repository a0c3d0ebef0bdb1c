"""Check that awkward forms of two cases give the result of their clean form.

    python experiments/awkward_forms.py FORMS MODEL [FORMS MODEL]... [--only NAME...]

FORMS holds a site `clean/`, a directory for each form, and `expected.json`:

    {form: {"expect": "same" | "refuse", "data": path within FORMS, "mentions": text}}

A "same" form must pass `check`, score within 0.01 Dice of `clean/` in every case, and get masks
with the shape and geometry of its images. `check` must name `mentions` for a "refuse" form.

A form with a "kind" of "2d" or "3d" is compared with `clean_2d/` or `clean_3d/`, and is skipped
unless MODEL is of that kind. It may also state the number of its "sites", its "subjects" and the
cases that are "trained_on". With "train", a model is trained on that data, the form's reference.
"""

import argparse
import csv
import json
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from PIL import Image, ImageOps

import siteadapt
from siteadapt.planner.data.consistency import find_training_cases
from siteadapt.planner.model.storage import load_model

DICE_TOLERANCE = 0.01
TRAINING_STEPS = 30


def predict_and_score(
    model: Path, data: Path, output_directory: Path
) -> tuple[tuple[Path, ...], np.ndarray]:
    masks = siteadapt.predict(model, data, output_directory / "masks")
    siteadapt.score(output_directory / "masks", data, output_directory / "scores")
    with (output_directory / "scores" / "cases.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["case"])
    return masks, np.array([float(row["dice"]) for row in rows])


def read_geometry(path: Path, *, with_itk: bool) -> np.ndarray:
    """Return shape and geometry as another program would read them."""
    if with_itk:
        files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
        image = sitk.ReadImage(files)
        return np.r_[image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection()]
    if ".nii" in path.name.lower():
        volume = nib.load(path)
        return np.r_[volume.shape, volume.affine.ravel(), volume.header["xyzt_units"]]
    with Image.open(path) as raster:
        return np.array(ImageOps.exif_transpose(raster).size)


def has_same_geometry(image: Path, mask: Path) -> bool:
    with_itk = image.is_dir() or image.suffix in (".nrrd", ".mha")
    expected, actual = (read_geometry(path, with_itk=with_itk) for path in (image, mask))
    return expected.shape == actual.shape and np.allclose(expected, actual, atol=1e-4)


def check_same_result(
    model: Path, data: Path, output_directory: Path, clean: np.ndarray, *, with_geometry: bool
) -> tuple[bool, str]:
    checked = siteadapt.check(data)
    if checked.problems:
        return False, str(checked.problems[0])
    try:
        masks, dice = predict_and_score(model, data, output_directory)
    except siteadapt.InputError as error:
        return False, str(error)
    images = [case.images[0] for case in checked.dataset.cases]
    # Other programs do not read the hospital forms' images alike, so `score` alone checks those.
    if with_geometry and not all(
        has_same_geometry(*pair) for pair in zip(images, masks, strict=True)
    ):
        return False, "a mask has another shape or geometry than its image"
    difference = np.abs(dice - clean).max()
    return bool(difference <= DICE_TOLERANCE), f"Dice differs by {difference:.4f}"


def check_refusal(data: Path, mentions: str) -> tuple[bool, str]:
    problems = siteadapt.check(data).problems
    named = [problem for problem in problems if mentions in str(problem)]
    return bool(named), named[0].cause if named else f"{mentions} is not named"


def check_counts(data: Path, form: dict[str, Any]) -> tuple[bool, str]:
    checked = siteadapt.check(data)
    counts = {
        "sites": len(checked.dataset.sites),
        "subjects": checked.subjects,
        "trained_on": len(find_training_cases(checked.dataset)[0]),
    }
    keys = counts.keys() & form.keys()
    return all(counts[key] == form[key] for key in keys), ", ".join(
        f"{k} {counts[k]}" for k in keys
    )


def check_forms(forms: Path, model: Path, scratch: Path, only: Collection[str]) -> list[bool]:
    expected = json.loads((forms / "expected.json").read_bytes())
    kind = "2d" if load_model(model).members[0].plan.configuration == "2d" else "3d"
    clean_name = f"clean_{kind}" if f"clean_{kind}" in expected else "clean"
    _, clean = predict_and_score(model, forms / clean_name, scratch / "reference")
    print(f"{forms}: clean Dice {clean.round(3).tolist()}")
    verdicts = []
    for name, form in expected.items():
        if form.get("kind", kind) != kind or (only and name not in only):
            continue
        data, form_model, reference = forms / form["data"], model, clean
        if "train" in form:
            training_data = forms / form["train"]
            form_model = siteadapt.train_source(
                training_data, scratch / f"{name}-model", steps=TRAINING_STEPS
            )
            _, reference = predict_and_score(form_model, training_data, scratch / f"{name}-train")
        if form["expect"] == "same":
            passed, detail = check_same_result(
                form_model, data, scratch / name, reference, with_geometry="kind" not in form
            )
        else:
            passed, detail = check_refusal(data, form["mentions"])
        if "train" in form:
            detail += f" from {reference.round(3).tolist()}"
        if form.keys() & {"sites", "subjects", "trained_on"}:
            has_counts, counts = check_counts(data, form)
            passed, detail = passed and has_counts, f"{detail}; {counts}"
        print(f"{'right' if passed else 'WRONG'}  {name:30}{form['expect']:8}{detail}")
        verdicts.append(passed)
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("paths", type=Path, nargs="+", metavar="FORMS MODEL")
    parser.add_argument("--only", nargs="+", default=(), metavar="NAME", help="run these forms")
    options = parser.parse_args()
    paths = options.paths
    if len(paths) % 2:
        parser.error("give a model after each directory of forms")
    verdicts = []
    for forms, model in zip(paths[::2], paths[1::2], strict=True):
        with tempfile.TemporaryDirectory() as scratch:
            verdicts += check_forms(forms, model, Path(scratch), options.only)
    print(f"{sum(verdicts)} of {len(verdicts)} forms right")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
