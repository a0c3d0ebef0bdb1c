"""The files that `predict` writes for one scan, and where they go."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from siteadapt.adaptation.quality.assessment import Assessment
from siteadapt.adaptation.quality.assessor import Assessor
from siteadapt.adaptation.quality.review_table import record_assessment
from siteadapt.commands.predict_masks import clear_other_values, remove_smaller_components
from siteadapt.commands.predict_review import MaskReview
from siteadapt.commands.predict_volumes import VolumeTable
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.data.checksums import hash_inputs
from siteadapt.planner.data.labels import Labels
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.data.mask_formats import (
    FORMAT_SUFFIXES,
    PER_STRUCTURE,
    find_format_problems,
    list_object_segments,
    list_structure_paths,
    write_segments,
)
from siteadapt.planner.data.output_paths import build_output_paths
from siteadapt.planner.inference.object_table import write_object_table
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.io.formats import get_stem
from siteadapt.planner.io.mask_segments import MaskSegment
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.io.writing import (
    get_mask_suffix,
    list_mask_paths,
    write_mask,
    write_prediction,
)
from siteadapt.planner.runtime.atomic import stage_atomic_write
from siteadapt.planner.runtime.case_store import CaseResultStore
from siteadapt.planner.runtime.errors import InputError, raise_problems
from siteadapt.planner.runtime.hashing import compute_digest
from siteadapt.planner.runtime.workspace import Workspace
from siteadapt.planner.tasks.task import get_task_type

_OBJECTS, _PROBABILITIES, _UNCERTAINTY = "objects", "probabilities", "uncertainty"


@dataclass(frozen=True)
class OutputOptions:
    """What is written for each scan. Without `mask_format`, a mask is a label map.

    `segments` are the structures to write, which may be fewer than the model's.
    """

    segments: Sequence[MaskSegment]
    mask_format: str | None = None
    keep_largest: bool = False
    probabilities: bool = False
    uncertainty: bool = False


@dataclass
class CaseJob:
    """One case on its way through `read_case`, `predict_case` and `write_case`.

    `mask_file` and `assessment` may come from an earlier run.
    """

    case: Case
    mask_path: Path
    input_hash: str
    mask_file: Path | None
    missing_paths: dict[str, Path]
    assessment: Assessment | None
    image: Scan | None = None
    image_to_assess: Scan | None = None
    mask: Scan | None = None
    probabilities: Array | None = None


def write_model_mask(mask: Scan, like: Path, path: Path, labels: Labels) -> Path:
    """Write a predicted mask with the values of the training labels, and return its path."""
    stored = mask.replace_array(labels.to_file_values(mask.array))
    return write_prediction(stored, like, path, get_task_type(labels).has_instance_ids)


class PredictionWriter:
    """Writes each case's mask and optional files, and skips those that an earlier run wrote.

    For each mask path, it stores the hash of the input that the files were computed from.
    """

    def __init__(
        self,
        workspace: Workspace,
        predictor: Predictor,
        assessor: Assessor | None,
        volumes: VolumeTable,
        options: OutputOptions,
        review: MaskReview | None = None,
    ) -> None:
        self._directory, self._predictor, self._assessor = workspace.directory, predictor, assessor
        self._volumes, self._options, self._review = volumes, options, review
        self._workspace = workspace
        self._has_instances = get_task_type(predictor.labels).has_instance_ids
        self._input_hashes = CaseResultStore(workspace.scratch_directory, str, suffix="")
        self._assessments = CaseResultStore(workspace.scratch_directory, Assessment)

    def assign_mask_paths(self, dataset: Dataset) -> dict[Case, Path]:
        """Return the mask path of each case, in the layout of earlier runs where there are any.

        The default path has a site directory only if there are several sites. Without this, a
        change in the number of sites would give a scan a second mask.
        """
        suffix = FORMAT_SUFFIXES.get(self._options.mask_format or "")
        paths = build_output_paths(dataset, self._directory, suffix)
        subdirectories = sorted(
            path
            for path in self._directory.glob("[!.]*")
            if path.is_dir() and not self._load_input_hash(path)
        )
        candidates = [self._directory]
        if len(dataset.sites) == 1:
            candidates += subdirectories
            site_directory = next((d for d in subdirectories if d.name == dataset.sites[0]), None)
            if site_directory and any(map(self._load_input_hash, site_directory.iterdir())):
                paths = {case: site_directory / path.name for case, path in paths.items()}
        used_paths = set(paths.values())
        for case, default_path in paths.items():
            if self._load_input_hash(default_path):
                continue
            alternatives = (directory / default_path.name for directory in candidates)
            unused = [path for path in alternatives if path not in used_paths]
            if earlier_path := self._find_earlier_mask(case, unused):
                paths[case] = earlier_path
                used_paths.add(earlier_path)
        return paths

    def list_paths(self, case: Case, mask_path: Path) -> list[Path]:
        """Return every file that may be written for `case`."""
        optional_paths = self._get_optional_paths(case, mask_path).values()
        return [*self._list_mask_files(mask_path), *optional_paths]

    def read_case(self, case: Case, mask_path: Path) -> CaseJob:
        """Return the job that writes the missing files of `case`. The scan is read if any is."""
        options, key = self._options, self._get_key(mask_path)
        raise_problems(case.problems + find_format_problems(options.mask_format, case))
        input_hash = _compute_input_hash(case)
        existing = [path for path in self.list_paths(case, mask_path) if path.exists()]
        if existing and self._load_input_hash(mask_path) != input_hash:
            raise InputError(
                existing[0],
                "exists already, but was not made from this scan as it is now",
                "Move it elsewhere so that it is predicted again, or choose another --out",
            )
        mask_file = self._find_complete_mask(mask_path)
        optional_paths = self._get_optional_paths(case, mask_path)
        missing = {kind: path for kind, path in optional_paths.items() if not path.exists()}
        assessment_key = f"{key}.{input_hash}"
        assessment = self._assessments.load(assessment_key) if self._assessor else None
        if assessment and self._review and not self._review.page.has_images(assessment_key):
            assessment = None
        needs_assessment = self._assessor and (assessment is None or _UNCERTAINTY in missing)
        job = CaseJob(case, mask_path, input_hash, mask_file, missing, assessment)
        if mask_file and not missing and not needs_assessment and self._volumes.has_mask(key):
            return job
        job.image = load_case(case, with_label=False).image
        job.image_to_assess = job.image if needs_assessment else None
        return job

    def count_values(self, job: CaseJob) -> int:
        """Return the number of values in the job's scan and in its probabilities."""
        if job.image is None:
            return 0
        output_count = self._predictor.labels.output_channel_count * self._options.probabilities
        return job.image.array.size + output_count * math.prod(job.image.shape)

    def predict_case(self, job: CaseJob) -> None:
        """Replace the job's image with its mask. No file is touched, so any thread may call it."""
        image, job.image = job.image, None
        if image is None:
            return
        predictor, name = self._predictor, str(job.case.images[0])
        if self._options.probabilities:
            job.probabilities = predictor.predict_probabilities(image, name)
        if job.probabilities is None or self._has_instances:
            finish_prediction = predictor.prepare_prediction(image, name)
            del image  # frees the raw scan before the network runs
            job.mask = finish_prediction()
        else:
            job.mask = predictor.decode_probabilities(image.replace_array(job.probabilities))
        if self._options.keep_largest:
            job.mask = remove_smaller_components(job.mask, predictor.labels)

    def write_case(self, job: CaseJob) -> Path:
        """Write the missing files of a predicted `job`, and return its mask file."""
        case, missing, key = job.case, job.missing_paths, self._get_key(job.mask_path)
        mask_file, like, assessment_key = job.mask_file, case.images[0], f"{key}.{job.input_hash}"
        if mask := job.mask:
            self._input_hashes.save(key, job.input_hash)
            mask_file = mask_file or self._write_mask(mask, like, job.mask_path)
            segments = None if self._has_instances else self._options.segments
            self._volumes.record_mask(key, case, mask, segments)
            if _OBJECTS in missing:
                write_object_table(mask, like, missing[_OBJECTS])
            if job.probabilities is not None and _PROBABILITIES in missing:
                with stage_atomic_write(missing[_PROBABILITIES]) as temporary_path:
                    np.savez_compressed(temporary_path, probabilities=job.probabilities)
            self._assess_mask(job, mask, assessment_key)
        assert mask_file is not None
        if job.assessment:
            record_assessment(self._workspace, mask_file, case, job.assessment)
            if self._review:
                self._review.add_mask(assessment_key, case, job.assessment, mask_file)
        return mask_file

    def _assess_mask(self, job: CaseJob, mask: Scan, key: str) -> None:
        if not (self._assessor and (image := job.image_to_assess)):
            return
        like, uncertainty = job.case.images[0], None
        if _UNCERTAINTY in job.missing_paths:
            uncertainty = mask.replace_array(np.zeros(mask.array.shape, np.uint8))
        job.assessment = self._assessor.assess_mask(image, mask, str(like), uncertainty)
        self._assessments.save(key, job.assessment)
        if uncertainty:
            write_mask(uncertainty, like, job.missing_paths[_UNCERTAINTY])
        if self._review:
            segments = self._options.segments
            shown = mask if self._has_instances else clear_other_values(mask, segments)
            self._review.render_mask(key, job.case, image, shown, job.assessment)

    def _write_mask(self, mask: Scan, reference_path: Path, path: Path) -> Path:
        labels, options = self._predictor.labels, self._options
        if options.mask_format:
            segments = list_object_segments(mask) if self._has_instances else options.segments
            write_segments(options.mask_format, mask, segments, reference_path, path)
            return path
        if len(options.segments) < len(labels.structures):
            mask = clear_other_values(mask, options.segments)
        return write_model_mask(mask, reference_path, path, labels)

    def _list_mask_files(self, mask_path: Path) -> list[Path]:
        if self._options.mask_format == PER_STRUCTURE:
            return list_structure_paths(mask_path, [s.name for s in self._options.segments])
        return list_mask_paths(mask_path, self._has_instances)

    def _find_complete_mask(self, mask_path: Path) -> Path | None:
        files = self._list_mask_files(mask_path)
        if self._options.mask_format == PER_STRUCTURE:
            return mask_path if all(path.exists() for path in files) else None
        return next((path for path in files if path.exists()), None)

    def _find_earlier_mask(self, case: Case, candidates: Sequence[Path]) -> Path | None:
        """Return the first of `candidates` that was computed from the input of `case`."""
        paths_by_hash = {
            input_hash: path
            for path in reversed(candidates)
            if (input_hash := self._load_input_hash(path))
        }
        if not paths_by_hash:
            return None
        try:
            return paths_by_hash.get(_compute_input_hash(case))
        except InputError:  # reported when the case is written
            return None

    def _load_input_hash(self, mask_path: Path) -> str | None:
        return self._input_hashes.load(self._get_key(mask_path))

    def _get_key(self, mask_path: Path) -> str:
        return compute_digest(mask_path.relative_to(self._directory).as_posix())

    def _get_optional_paths(self, case: Case, mask_path: Path) -> dict[str, Path]:
        paths = {}
        if self._has_instances:
            paths[_OBJECTS] = mask_path.with_name(f"{get_stem(mask_path)}.objects.csv")
        if self._options.probabilities:
            paths[_PROBABILITIES] = mask_path.with_name(f"{get_stem(mask_path)}.npz")
        if self._options.uncertainty:
            name = mask_path.name
            if self._options.mask_format:
                name = get_stem(mask_path) + get_mask_suffix(case.images[0])
            paths[_UNCERTAINTY] = mask_path.parent / _UNCERTAINTY / name
        return paths


def _compute_input_hash(case: Case) -> str:
    return compute_digest([hash_inputs(case.images), case.channel_order])
