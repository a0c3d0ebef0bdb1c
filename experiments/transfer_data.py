"""Lay out the sites of the transfer suite, each as `all`, `unlabelled` and `held_out`.

python experiments/transfer_data.py DATA DIRECTORY

Subjects alternate between the two halves. Nuclei become one foreground class, and the CT site
names its channel CT.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
from PIL import Image

COLLECTIONS = ("prostate", "glioma", "retina", "nuclei", "abdomen", "wbc", "fundus", "breast")
_ORGANS = {"background": 0, "1": 1, "2": 2, "3": 3, "4": 4}


def get_case_name(path: Path) -> str:
    return re.sub(r"(_000\d)?(\.nii\.gz|\.\w+)$", "", path.name)


def get_subject(case: str) -> str:
    """Return the subject of `case`: CHASE has both eyes, and BUS-BRA several views."""
    return re.sub(r"^(chase_\d+|busbra-\d+).*", r"\1", case)


def link_cases(site: Path, subjects: list[str], directory: Path, with_labels: bool) -> None:
    for kind in ("images", "labels") if with_labels else ("images",):
        (directory / kind).mkdir(parents=True)
        for path in (site / kind).iterdir():
            if get_subject(get_case_name(path)) not in subjects:
                continue
            if kind == "labels" and site.parent.name == "nuclei":
                foreground = np.asarray(Image.open(path)) > 0
                Image.fromarray(foreground.astype(np.uint8)).save(directory / kind / path.name)
            else:
                (directory / kind / path.name).symlink_to(path)
    if site.name == "btcv_ct":
        description = {"channel_names": {"0": "CT"}, "labels": _ORGANS, "file_ending": ".nii.gz"}
        (directory / "dataset.json").write_text(json.dumps(description))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    for collection in COLLECTIONS:
        for labels in (options.data / collection).glob("*/labels"):
            site, directory = labels.parent, options.directory / labels.parent.name
            subjects = sorted({get_subject(get_case_name(path)) for path in labels.iterdir()})
            link_cases(site, subjects, directory / "all", with_labels=True)
            link_cases(site, subjects[::2], directory / "unlabelled", with_labels=False)
            link_cases(site, subjects[::2], directory / "labelled", with_labels=True)
            link_cases(site, subjects[1::2], directory / "held_out", with_labels=True)


if __name__ == "__main__":
    main()
