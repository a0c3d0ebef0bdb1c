"""Write a mask as DICOM SEG or RTSTRUCT. Both copy the patient and study of their series."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
import pydicom
from pydicom.sr.codedict import codes

from siteadapt.planner.io.contour_tracing import trace_polygons
from siteadapt.planner.io.dicom import SourceSlices, read_source_slices
from siteadapt.planner.io.dicom_frames import Frame
from siteadapt.planner.io.dicom_provenance import CONTOUR_DATA_TAG, add_provenance_tag
from siteadapt.planner.io.mask_segments import MaskSegment, has_overlaps, number_segments
from siteadapt.planner.io.scan import Array, Scan
from siteadapt.planner.runtime.atomic import stage_atomic_write
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.version import VERSION

_PROGRAM = "siteadapt"
_SERIES_NUMBER = 900  # after the scanner's own series
_MAX_NAME_BYTES = 64  # of the value representation LO
_STUDY_COMPONENT_CLASS = "1.2.840.10008.3.1.2.3.1"
_REQUIRED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
_OTHER_FORMAT_REMEDY = "Export the series with its headers, or choose another --format"


def write_dicom_seg(mask: Scan, segments: Sequence[MaskSegment], series: Path, path: Path) -> None:
    """Write a binary SEG, with a frame for each source image on which a segment occurs."""
    source = read_source_slices(series)
    with _explain_header_errors(series):
        headers = _read_headers(source)
        first = headers[source.frames[0].path]
        frames, array = source.frames, mask.array[0, source.slice_indices]
        images: dict[str, Any] = {"source_images": list(headers.values())}
        if "PerFrameFunctionalGroupsSequence" not in first:
            _correct_slice_distances(source, images["source_images"])
        elif len(headers) == 1 and len(frames) == int(first.get("NumberOfFrames") or 1):
            array = array[np.argsort([frame.index for frame in frames])]
        else:  # highdicom pairs frames only with those of one whole multi-frame file
            images = {
                "source_images": [first],
                "further_source_images": list(headers.values())[1:] or None,
                "plane_positions": [
                    hd.PlanePositionSequence("PATIENT", frame.position) for frame in frames
                ],
            }
        if has_overlaps(segments):
            array = np.stack([segment.select_voxels(array) for segment in segments], axis=-1)
        else:
            array = number_segments(array, segments, range(1, len(segments) + 1))
        dataset = hd.seg.Segmentation(
            pixel_array=array,
            segmentation_type="BINARY",
            segment_descriptions=_describe_segments(segments),
            content_label="AUTOMATIC",
            **images,
            **_describe_instance(),
        )
        _save_dataset(dataset, path)


def write_rtstruct(mask: Scan, segments: Sequence[MaskSegment], series: Path, path: Path) -> None:
    """Write an unapproved structure set, with closed planar contours on the source images."""
    source = read_source_slices(series)
    with _explain_header_errors(series):
        headers = _read_headers(source)
        first = headers[source.frames[0].path]
        if not (source.grid.has_position and first.get("FrameOfReferenceUID")):
            cause = "states no position or no FrameOfReferenceUID, which contours need"
            raise InputError(series, cause, _OTHER_FORMAT_REMEDY)
        dataset = _make_structure_set(first, list(headers.values()))
        for number, (segment, name) in enumerate(_name_segments(segments), 1):
            contours = [
                _make_contour(polygon, frame, headers[frame.path])
                for frame, index in zip(source.frames, source.slice_indices, strict=True)
                for polygon in trace_polygons(segment.select_voxels(mask.array[0, index]))
            ]
            _append_roi(dataset, number, name, segment.colour, contours)
        _save_dataset(dataset, path)


def _read_headers(source: SourceSlices) -> dict[Path, Any]:
    """Return the header of each file, in the order of the slices."""
    headers = {}
    for path in dict.fromkeys(frame.path for frame in source.frames):
        headers[path] = header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        if missing := [keyword for keyword in _REQUIRED_UIDS if not header.get(keyword)]:
            cause = f"has no {missing[0]}, by which a DICOM result refers to its series"
            raise InputError(path, cause, _OTHER_FORMAT_REMEDY)
    return headers


def _correct_slice_distances(source: SourceSlices, headers: Sequence[Any]) -> None:
    """Set the fields that a SEG copies, which a series may omit or state wrongly."""
    if not source.grid.has_position:
        return
    affine = source.grid.affine[:3, :3]
    distance = abs(np.linalg.det(affine)) / np.linalg.norm(np.cross(affine[:, 1], affine[:, 2]))
    for header in headers:
        header.SpacingBetweenSlices = f"{distance:.8g}"
        header.SliceThickness = header.get("SliceThickness") or header.SpacingBetweenSlices
        if source.grid.storage.source_slice_indices:
            del header.SpacingBetweenSlices


def _describe_instance() -> dict[str, Any]:
    return {
        "series_instance_uid": hd.UID(),
        "series_number": _SERIES_NUMBER,
        "series_description": f"Automatic segmentation by {_PROGRAM}, not reviewed",
        "sop_instance_uid": hd.UID(),
        "instance_number": 1,
        "manufacturer": _PROGRAM,
        "manufacturer_model_name": _PROGRAM,
        "software_versions": VERSION,
        "device_serial_number": "0",
        "specific_character_set": "ISO_IR 192",
    }


def _name_segments(segments: Sequence[MaskSegment]) -> Iterator[tuple[MaskSegment, str]]:
    """Yield each segment with a name that DICOM allows. A shortened name gets its number."""
    for number, segment in enumerate(segments, 1):
        name = re.sub(r"[\\\x00-\x1f\x7f]", "_", segment.name)
        if len(name.encode()) > _MAX_NAME_BYTES:
            suffix = f"~{number}"
            name = name.encode()[: _MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix
        yield segment, name


def _describe_segments(segments: Sequence[MaskSegment]) -> list[Any]:
    algorithm = hd.AlgorithmIdentificationSequence(
        _PROGRAM, codes.DCM.ArtificialIntelligence, VERSION
    )
    return [
        hd.seg.SegmentDescription(
            number,
            name,
            # A model knows its structures by name alone, so the codes are generic.
            segmented_property_category=codes.SCT.Tissue,
            segmented_property_type=codes.SCT.Tissue,
            algorithm_type="AUTOMATIC",
            algorithm_identification=algorithm,
            display_color=hd.color.CIELabColor.from_rgb(*segment.colour),
        )
        for number, (segment, name) in enumerate(_name_segments(segments), 1)
    ]


def _make_structure_set(first: Any, headers: Sequence[Any]) -> Any:
    """Return a structure set without ROIs that refers to all of `headers`."""
    dataset = hd.base.SOPClass(
        study_instance_uid=first.StudyInstanceUID,
        sop_class_uid=pydicom.uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        # Explicit VR limits a contour to 64 KB.
        transfer_syntax_uid=pydicom.uid.ImplicitVRLittleEndian,
        **_describe_instance(),
    )
    dataset.copy_patient_and_study_information(first)
    series = _make_item(
        SeriesInstanceUID=first.SeriesInstanceUID,
        ContourImageSequence=list(map(_make_image_reference, headers)),
    )
    study = _make_item(
        ReferencedSOPClassUID=_STUDY_COMPONENT_CLASS,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    frame_of_reference = _make_item(
        FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study]
    )
    dataset.update(
        _make_item(
            OperatorsName="",
            FrameOfReferenceUID=first.FrameOfReferenceUID,
            PositionReferenceIndicator=first.get("PositionReferenceIndicator", ""),
            StructureSetLabel="AUTOMATIC",
            StructureSetName=dataset.SeriesDescription,
            StructureSetDate=dataset.InstanceCreationDate,
            StructureSetTime=dataset.InstanceCreationTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[frame_of_reference],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    return dataset


def _append_roi(
    dataset: Any, number: int, name: str, colour: Sequence[int], contours: list[Any]
) -> None:
    dataset.StructureSetROISequence.append(
        _make_item(
            ROINumber=number,
            ROIName=name,
            ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
            ROIGenerationAlgorithm="AUTOMATIC",
            ROIGenerationDescription=f"{_PROGRAM} {VERSION}",
        )
    )
    # The sequence is written even if it is empty, since some readers require it.
    dataset.ROIContourSequence.append(
        _make_item(ReferencedROINumber=number, ROIDisplayColor=[*colour], ContourSequence=contours)
    )
    dataset.RTROIObservationsSequence.append(
        _make_item(
            ObservationNumber=number,
            ReferencedROINumber=number,
            RTROIInterpretedType="",
            ROIInterpreter="",
        )
    )


def _make_contour(polygon: Array, frame: Frame, header: Any) -> Any:
    along_row, along_column = np.reshape(frame.directions, (2, 3))
    points = (polygon * frame.spacing) @ [along_column, along_row] + frame.position
    reference = _make_image_reference(header)
    if "PerFrameFunctionalGroupsSequence" in header:
        reference.ReferencedFrameNumber = frame.index + 1
    contour = _make_item(
        ContourImageSequence=[reference],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
    )
    # As bytes, since pydicom would create an object for each number. No VR is stored.
    text = "\\".join(f"{value:.9g}" for value in points.round(6).ravel().tolist())
    contour.add_new(CONTOUR_DATA_TAG, "OB", (text + " " * (len(text) % 2)).encode())
    return contour


def _make_image_reference(header: Any) -> Any:
    return _make_item(
        ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID
    )


def _make_item(**fields: Any) -> Any:
    item: Any = pydicom.Dataset()
    item.update(fields)
    return item


def _save_dataset(dataset: Any, path: Path) -> None:
    add_provenance_tag(dataset)
    with stage_atomic_write(path) as temporary_path:
        dataset.save_as(temporary_path, enforce_file_format=True)


@contextmanager
def _explain_header_errors(series: Path) -> Iterator[None]:
    """Hide the libraries' warnings and messages, which may quote a patient's fields."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        # An AttributeError names the missing field, and quotes no value.
        detail = str(error) if isinstance(error, AttributeError) else type(error).__name__
        cause = f"has headers from which no valid DICOM result can be made ({detail})"
        raise InputError(series, cause, _OTHER_FORMAT_REMEDY) from None
