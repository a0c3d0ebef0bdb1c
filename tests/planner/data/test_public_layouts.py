"""Files that other projects publish, with their references. See --format-samples."""

import numpy as np
from PIL import Image

import siteadapt
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.io.reading import read_label
from siteadapt.planner.io.segments import read_segment_names


def load_labels(site, **options):
    checked = siteadapt.check(site, **options)
    assert checked.problems == ()
    return checked, [load_case(case, with_label=True).label for case in checked.dataset.cases]


def test_totalsegmentator_masks_equal_its_label_map(format_samples):
    directory = format_samples / "totalsegmentator_structures"
    checked, (label,) = load_labels(directory / "site")
    reference = read_label(directory / "reference/example_seg_fast.nii.gz")
    np.testing.assert_array_equal(label.array > 0, reference.array > 0)
    pairs = np.unique([label.array.ravel(), reference.array.ravel()], axis=1)
    assert pairs.shape[1] == len(checked.labels.values) == len(np.unique(reference.array))


def test_first_slicer_layer_equals_the_single_layer_file(format_samples):
    directory = format_samples / "slicer_layers"
    reference = directory / "reference/Segmentation.seg.nrrd"
    names = [name for _, name in sorted(read_segment_names(reference).items())]
    checked, (label,) = load_labels(directory / "site", structures=names)
    assert checked.labels.names == tuple(names) and len(names) == 7
    np.testing.assert_array_equal(label.array, read_label(reference).array)
    problems = siteadapt.check(directory / "site").problems
    assert problems and all("overlapping sphere" in problem.cause for problem in problems)


def test_bids_masks_equal_their_merged_form(format_samples):
    site = format_samples / "bids_microscopy/site"
    checked, labels = load_labels(site)
    assert (checked.labels.names, checked.subjects) == (("axon", "myelin"), 2)
    for label, path in zip(labels, sorted(site.rglob("*axonmyelin*.png")), strict=True):
        merged = np.asarray(Image.open(path).convert("L"))
        expected = np.select([merged == 255, merged > 0], [1, 2])
        is_exact = np.isin(merged, (0, 127, 128, 255))  # nine grey pixels are in both masks
        np.testing.assert_array_equal(label.array[0, 0][is_exact], expected[is_exact])
