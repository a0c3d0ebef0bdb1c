"""Group the DICOM files below a directory into series, from their headers alone."""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from siteadapt.planner.io.dicom_frames import is_image
from siteadapt.planner.io.formats import DICOM, detect_format, is_virtual_path, list_directory_files
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.hashing import compute_digest

_KEYWORDS = (
    *("SOPClassUID", "Modality", "ImageType", "PatientID", "StudyInstanceUID", "SeriesInstanceUID"),
    *("SeriesNumber", "SeriesDescription", "ProtocolName", "FrameOfReferenceUID", "Rows"),
    *("SamplesPerPixel", "NumberOfFrames", "ImagePositionPatient", "ImageOrientationPatient"),
    "SOPInstanceUID",
)
_SECONDARY_CAPTURE_CLASS = re.compile(r"1\.2\.840\.10008\.5\.1\.4\.1\.1\.7(\.\d)?")
_FUNCTIONAL_GROUPS = 0x5200  # the group of tags that has the positions of an enhanced image
_LABEL_GROUPS = (0x0062, 0x3006)  # the groups of tags for segments and for contours
_LABEL_MODALITIES = ("SEG", "RTSTRUCT")
_LOCALIZER_DESCRIPTION = re.compile(r"locali[sz]er|scout|survey|surview|topogram", re.IGNORECASE)
_MAX_OVERVIEW_COUNT = 2  # in a series of another orientation
_MAX_OVERVIEW_COSINE = 0.7  # between the normals of an overview and of a stack


@dataclass(frozen=True, slots=True)
class Header:
    """The fields of a file that assign it to a series. `normal` is empty if it is not stated."""

    path: Path
    kind: Literal["image", "label", "other", "damaged"]
    patient_id: str = ""
    study_uid: str = ""
    series_uid: str = ""
    instance_uid: str = ""
    frame_of_reference_uid: str = ""
    series_number: str = ""
    description: str = ""
    modality: str = ""
    frame_count: int = 1
    normal: tuple[float, ...] = ()
    has_position: bool = False
    is_localizer: bool = False
    is_screen_capture: bool = False

    # Some anonymisers give all patients the same UIDs.
    @property
    def study_key(self) -> tuple[str, str]:
        return self.patient_id, self.study_uid

    @property
    def series_key(self) -> tuple[str, str]:
        return self.patient_id, self.series_uid


@dataclass(frozen=True)
class Series:
    """The image files of a series, without the localizers and overviews among its slices."""

    headers: tuple[Header, ...]

    @property
    def first(self) -> Header:
        return self.headers[0]

    @property
    def files(self) -> list[Path]:
        return [header.path for header in self.headers]

    @property
    def frame_count(self) -> int:
        return sum(header.frame_count for header in self.headers)

    @property
    def is_volume(self) -> bool:
        """Whether it has several slices with positions, and is not a localizer."""
        return self.first.has_position and self.frame_count > 1 and not self.is_localizer

    @property
    def is_localizer(self) -> bool:
        is_named = bool(_LOCALIZER_DESCRIPTION.search(self.first.description))
        return self.first.is_localizer or is_named or bool(_find_other_planes(self.headers))

    def describe(self) -> str:
        """Return a text such as `2 "t2_tra" (MR, 20 slices in SE2)`."""
        first = self.first
        name = f'{first.series_number} "{first.description}"'.lstrip()
        return f"{name} ({first.modality}, {self.frame_count} slices in {first.path.parent.name})"


def read_header(path: Path) -> Header:
    """Return the header of a DICOM file. It is parsed once while the file is unchanged."""
    try:
        version = _read_version(path)
    except OSError:
        return Header(path, "damaged")
    return _parse_header(path, version)


def _read_version(path: Path) -> tuple[int, ...]:
    """Return values that change with a file or directory. On Windows, ctime is its creation."""
    status = path.stat()
    return status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size


def read_headers(path: Path) -> list[Header]:
    """Return the headers of a file, of the DICOM files below a directory, or of a virtual path."""
    if is_virtual_path(path):
        return list(map(read_header, list_virtual_path_files(path)))
    files = list_directory_files(path) if path.is_dir() else [path]
    return [read_header(file) for file in files if detect_format(file) == DICOM]


def group_series(headers: Iterable[Header]) -> list[Series]:
    """Return the image series, in the order of their first files."""
    groups = defaultdict(list)
    for header in headers:
        if header.kind == "image":
            groups[header.series_key].append(header)
    return [Series(tuple(_drop_overviews(group))) for group in groups.values()]


def list_candidates(headers: Iterable[Header]) -> list[Series]:
    """Return the series that may be the scan. Localizers and screen captures are a last resort."""
    series = group_series(headers)
    volumes = [item for item in series if item.is_volume]
    positioned = [item for item in series if item.first.has_position]
    return (
        [item for item in volumes if not item.first.is_screen_capture]
        or volumes
        or [item for item in positioned if not item.first.is_localizer]
        or [item for item in series if not item.first.is_localizer]
        or series
    )


def describe_candidates(candidates: Sequence[Series]) -> str:
    return f"{len(candidates)} DICOM series: {'; '.join(item.describe() for item in candidates)}"


def get_common_directory(files: Iterable[Path]) -> Path:
    return Path(os.path.commonpath({file.parent for file in files}))


def make_series_path(series: Series) -> Path:
    """Return the only file of `series`, its own directory, or else a virtual path."""
    if len(series.headers) == 1:
        return series.first.path
    directory = get_common_directory(series.files)
    index = _index_directory(directory, _read_version(directory))
    filename = _get_virtual_filename("series", series.first.series_key)
    own_filenames = {*_list_virtual_filenames(series.first), ""}
    return directory if index.keys() <= own_filenames else directory / filename


def make_study_path(header: Header, directory: Path) -> Path:
    """Return a virtual path for the study of `header`, whose files lie below `directory`."""
    return directory / _get_virtual_filename("study", header.study_key)


def list_virtual_path_files(path: Path) -> list[Path]:
    """Return the files of a virtual path, and the damaged files that may belong to it."""
    directory = path.parent
    version = _read_version(directory)
    if path.name not in _index_directory(directory, version):
        _index_directory.cache_clear()  # files may have been overwritten
    index = _index_directory(directory, version)
    if path.name not in index:
        raise InputError(path, "denotes DICOM files that are no longer there", "Restore them")
    return index[path.name] + index.get("", [])


@lru_cache(maxsize=256)
def _index_directory(directory: Path, version: tuple[int, ...]) -> dict[str, list[Path]]:
    """Map virtual filenames to files, and "" to damaged files. `version` invalidates the cache."""
    index = defaultdict(list)
    for header in read_headers(directory):
        if header.kind == "image":
            for filename in _list_virtual_filenames(header):
                index[filename].append(header.path)
        elif header.kind == "damaged":
            index[""].append(header.path)
    return dict(index)


def _list_virtual_filenames(header: Header) -> list[str]:
    return [
        _get_virtual_filename("series", header.series_key),
        _get_virtual_filename("study", header.study_key),
    ]


@lru_cache(maxsize=256)
def _get_virtual_filename(level: str, key: tuple[str, ...]) -> str:
    return f"{level}={compute_digest(key)[:16]}.dcm"


def _drop_overviews(headers: list[Header]) -> list[Header]:
    """Remove the localizers, and the overviews that show where a reformatted stack lies."""
    headers = [header for header in headers if not header.is_localizer] or headers
    overviews = _find_other_planes(headers)
    if len(overviews) <= _MAX_OVERVIEW_COUNT < len(headers) - len(overviews):
        return [header for header in headers if header not in overviews]
    return headers


def _find_other_planes(headers: Sequence[Header]) -> list[Header]:
    """Return the images that are far from parallel to the most frequent plane."""
    normals = Counter(header.normal for header in headers if header.normal)
    if len(normals) < 2:
        return []
    common = normals.most_common(1)[0][0]
    others = {normal for normal in normals if abs(np.dot(normal, common)) < _MAX_OVERVIEW_COSINE}
    return [header for header in headers if header.normal in others]


@lru_cache(maxsize=2**17)
def _parse_header(path: Path, version: tuple[int, ...]) -> Header:
    """Parse a file up to its bulk data. `version` invalidates the cache."""
    from pydicom.filereader import read_partial
    from pydicom.tag import Tag

    last_group = 0

    def is_bulk_data(tag: Any, *_: object) -> bool:
        nonlocal last_group
        last_group = tag >> 16
        return last_group >= _FUNCTIONAL_GROUPS or last_group in _LABEL_GROUPS

    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            tags: list[Any] = list(map(Tag, _KEYWORDS))
            dataset = read_partial(file, is_bulk_data, force=True, specific_tags=tags)
            return _convert_header(path, dataset, is_enhanced=last_group == _FUNCTIONAL_GROUPS)
    except Exception:  # reading the series reports the cause
        return Header(path, "damaged")


def _convert_header(path: Path, dataset: Any, *, is_enhanced: bool) -> Header:
    def get_text(keyword: str) -> str:
        return str(dataset.get(keyword) or "").strip()

    header = Header(
        path,
        "label" if get_text("Modality") in _LABEL_MODALITIES else "other",
        patient_id=get_text("PatientID"),
        study_uid=get_text("StudyInstanceUID"),
        series_uid=get_text("SeriesInstanceUID"),
        instance_uid=get_text("SOPInstanceUID"),
        frame_of_reference_uid=get_text("FrameOfReferenceUID"),
        series_number=get_text("SeriesNumber"),
        description=get_text("SeriesDescription") or get_text("ProtocolName"),
        modality=get_text("Modality"),
    )
    if not is_image(dataset):
        return header
    if "Rows" not in dataset:
        return Header(path, "damaged")
    normal: tuple[float, ...] = ()
    if len(directions := dataset.get("ImageOrientationPatient") or ()) == 6:
        normal = _compute_normal(tuple(map(float, directions)))
    return replace(
        header,
        kind="image",
        frame_count=int(dataset.get("NumberOfFrames") or 1),
        normal=normal,
        has_position=bool(dataset.get("ImagePositionPatient")) or is_enhanced,
        is_localizer="LOCALIZER" in (dataset.get("ImageType") or ()),
        is_screen_capture=(dataset.get("SamplesPerPixel") or 1) > 1
        or bool(_SECONDARY_CAPTURE_CLASS.fullmatch(get_text("SOPClassUID"))),
    )


@lru_cache(maxsize=16)
def _compute_normal(directions: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(np.cross(directions[:3], directions[3:]).tolist()) if any(directions) else ()
