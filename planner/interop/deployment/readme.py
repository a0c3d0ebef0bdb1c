"""The README of an export."""

from siteadapt.planner.model.model import Model
from siteadapt.planner.runtime.text import escape_unprintable
from siteadapt.planner.runtime.version import VERSION

_TEMPLATE = """\
# Segmentation model

Exported by siteadapt {version}, which it does not need. It is for research, and is no medical
device. Its masks need a review.

    channels, in order: {channels}
    mask values: {labels}

## Predict

{usage}
Images are NIfTI, NRRD, MHA, PNG, JPEG, BMP or TIFF. A mask has its image's grid and format (PNG for
JPEG and BMP), and no file is overwritten. Intensities must be in the training scans' unit, such as
Hounsfield units for CT or SUV for PET: the scripts check little of that.

## Pipeline

A network maps float32 patches of the shape (sample, channel, *patch) to logits. It gives wrong
masks without the steps around it, which `scripts/pipeline.py` runs with the keys of `{settings}`:

1. Apply `modality_windows` to an image of another modality than the model's, and crop the image
   to its non-zero voxels. Arrays are (slice, row, column), the reverse of NIfTI.
2. For each of `members`, permute and flip the axes to `orientation`. The columns of its
   `directions` are the training scans' axes in RAS, before `transpose`.
3. Apply `normalisation` to each channel, and resample to `spacing` with `interpolation`. In a
   cascade, append the one-hot mask of the `previous` stage.
4. Pad with zeros to `patch`. Average the logits over `networks`, `flips` and tiles with `overlap`,
   with Gaussian weights (sigma is an eighth of the patch).
5. Resample the logits linearly to the image's grid. Average the members' probabilities.
6. Take the argmax of `outputs`. With `region_classes`, paint each output above 0.5 in order.
7. Keep the largest component of each group in `keep_largest`, and map to `class_values`.
"""


def format_readme(model: Model, usage: str, settings_path: str) -> str:
    return _TEMPLATE.format(
        version=VERSION,
        channels=escape_unprintable(", ".join(model.channels)),
        labels=escape_unprintable(model.labels.describe()),
        usage=usage,
        settings=settings_path,
    )
