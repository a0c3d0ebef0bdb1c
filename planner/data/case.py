"""Cases and datasets as they are stored on disk."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from siteadapt.planner.data.labels import Labels
from siteadapt.planner.data.selection import Selection, StructureRequest
from siteadapt.planner.runtime.errors import Problem

MANIFEST_SUBJECT_SOURCE = "the manifest"


@dataclass(frozen=True)
class ModelInput:
    """The kind of image that a model takes.

    `is_volumetric` is true if it was trained on volumes. `mask_like` and `colour` say whether its
    training images looked like masks or were 2D colour images, and are None where that is unknown.
    """

    channel_count: int
    is_volumetric: bool
    mask_like: bool | None = None
    colour: bool | None = None


@dataclass(frozen=True)
class LabelPart:
    """One of several files of a label: the mask of one `structure`, the work of one `rater`.

    With `values`, the file is a label map, and the structure has those values in it.
    """

    path: Path
    structure: str | None = None
    rater: str | None = None
    values: tuple[int, ...] = ()


@dataclass(frozen=True)
class Case:
    """One scan: a file or DICOM directory per channel (a colour image holds three), and a label.

    `problems` were detected during discovery; loading the case raises them, and also
    `label_problems` if the label is requested. A `held_out` case belongs to a declared test set.
    If it `is_listed` in a manifest, its files are not judged by their names.
    With `has_inferred_channels`, `channel_names` are file names, and a model picks among them.
    `subject_directory` names the directory that holds all cases of its subject.
    `subject_source` says how `subject` was inferred. `channel_names` and `declared_labels` are what
    the case's own dataset.json or manifest states. `model_input` is set where a model will take the
    case, and disambiguates files whose axes are unnamed.

    Loading applies `channel_order`, the stored index of each channel that it returns, and
    `value_map`, pairs of a stored label value and its replacement (other values are unchanged).
    With `accepts_predictions`, the label may be an unedited mask that siteadapt wrote.
    `unannotated_structures` names the expected structures that its dataset.json does not declare.

    A label of several files has them in `label_parts`, and `label` only locates it in messages.
    `structures` are those of `--structures`. `segment_values` are the values of its named masks, in
    the order in which they are painted; they are None for a label map, and before matching.
    With `has_arbitrary_values`, nothing stated those values, so only names can match them.
    `series_candidates` are the DICOM series of its study that `--series` allows.
    """

    site: str
    name: str
    images: tuple[Path, ...]
    label: Path | None
    subject: str
    problems: tuple[Problem, ...] = ()
    label_problems: tuple[Problem, ...] = ()
    held_out: bool = False
    subject_source: str = field(default="case names", compare=False)
    channel_names: tuple[str, ...] | None = field(default=None, compare=False)
    declared_labels: Labels | None = field(default=None, compare=False)
    model_input: ModelInput | None = field(default=None, compare=False)
    channel_order: tuple[int, ...] | None = field(default=None, compare=False)
    value_map: tuple[tuple[int, int], ...] = field(default=(), compare=False)
    accepts_predictions: bool = field(default=False, compare=False)
    unannotated_structures: tuple[str, ...] = field(default=(), compare=False)
    is_listed: bool = field(default=False, compare=False)
    has_inferred_channels: bool = field(default=False, compare=False)
    subject_directory: str | None = field(default=None, compare=False)
    label_parts: tuple[LabelPart, ...] = field(default=(), compare=False)
    structures: tuple[StructureRequest, ...] = field(default=(), compare=False)
    has_arbitrary_values: bool = field(default=False, compare=False)
    segment_values: tuple[tuple[str, int], ...] | None = field(default=None, compare=False)
    series_candidates: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def has_stated_subject(self) -> bool:
        return self.subject_source == MANIFEST_SUBJECT_SOURCE

    def find_stored_values(self, values: Iterable[int]) -> list[int]:
        """Invert `value_map` for `values`. Of several stored values, the lowest is returned."""
        inverse = {new: stored for stored, new in reversed(self.value_map)}
        if 0 not in dict(self.value_map):
            inverse[0] = 0
        return sorted({inverse.get(value, value) for value in values})


@dataclass(frozen=True)
class Dataset:
    """Cases sorted by site and name, with what a dataset.json or manifest declares of them.

    `problems` belong to no case, such as a manifest's row without a name. `label_problems`, such
    as a label without an image, matter only where labels are read. `task` is set where the user
    or a model states it. If `is_matched`, `channel_names` and `labels` describe the loaded cases.
    """

    root: Path
    cases: tuple[Case, ...]
    channel_names: tuple[str, ...] | None = None
    labels: Labels | None = None
    problems: tuple[Problem, ...] = ()
    label_problems: tuple[Problem, ...] = ()
    warnings: tuple[Problem, ...] = ()
    task: str | None = None
    is_matched: bool = False
    selection: Selection = field(default_factory=Selection)

    @property
    def has_instances(self) -> bool:
        return self.labels is not None and self.labels.instances

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(case.site for case in self.cases))
