"""DICOM series with their SEG and RTSTRUCT labels. Arrays are in NIfTI's axis order."""

import nibabel as nib
import numpy as np
from pydicom import uid
from pydicom.dataset import FileMetaDataset
from pydicom.pixels import pack_bits
from skimage.measure import find_contours

from tests.planner.io.samples import (
    AFFINE,
    RAS_TO_LPS,
    compute_slice_geometry,
    make_dicom_dataset,
    make_dicom_item,
)


def make_series(
    array, affine=AFFINE, *, indices=None, patient=1, study=1, number=1, description="", **fields
):
    """Return the slices of `array`, which lie at the fractional slice `indices` of `affine`."""
    study_uid = f"1.2.{patient}.{study}"
    fields = {
        "PatientID": f"id{patient}",
        "StudyInstanceUID": study_uid,
        "FrameOfReferenceUID": f"{study_uid}.0",
        "SeriesNumber": number,
        "SeriesDescription": description,
        "Modality": "MR",
        **fields,
    }
    positions = range(array.shape[2]) if indices is None else indices
    return [
        make_dicom_dataset(
            plane,
            f"{study_uid}.{number}",
            **compute_slice_geometry(position, affine) | fields | {"InstanceNumber": index + 1},
        )
        for index, (position, plane) in enumerate(zip(positions, array.T, strict=True))
    ]


def save_dataset(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def make_non_image(source, sop_class, modality, **fields):
    dataset = make_dicom_item(
        SOPClassUID=sop_class,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        Modality=modality,
        PatientID=source.PatientID,
        StudyInstanceUID=source.StudyInstanceUID,
        **fields,
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def make_segmentation(source, masks, affine=AFFINE, indices=None):
    """Return a binary SEG of named `masks`, with the non-empty frames in a shuffled order."""
    frames = [
        (number, index if indices is None else indices[index], plane)
        for number, mask in enumerate(masks.values(), 1)
        for index, plane in enumerate(mask.T)
        if plane.any()
    ]
    frames = [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]
    geometry = compute_slice_geometry(0, affine)
    shared = make_dicom_item(
        PlaneOrientationSequence=[
            make_dicom_item(ImageOrientationPatient=geometry["ImageOrientationPatient"])
        ],
        PixelMeasuresSequence=[make_dicom_item(PixelSpacing=geometry["PixelSpacing"])],
    )
    per_frame = [
        make_dicom_item(
            PlanePositionSequence=[
                make_dicom_item(
                    ImagePositionPatient=compute_slice_geometry(i, affine)["ImagePositionPatient"]
                )
            ],
            SegmentIdentificationSequence=[make_dicom_item(ReferencedSegmentNumber=number)],
        )
        for number, i, _ in frames
    ]
    planes = np.array([plane for *_, plane in frames], np.uint8)
    dataset = make_non_image(
        source,
        uid.SegmentationStorage,
        "SEG",
        FrameOfReferenceUID=source.FrameOfReferenceUID,
        ReferencedSeriesSequence=[make_dicom_item(SeriesInstanceUID=source.SeriesInstanceUID)],
        SegmentationType="BINARY",
        SegmentSequence=[
            make_dicom_item(SegmentNumber=number, SegmentLabel=name)
            for number, name in enumerate(masks, 1)
        ],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=per_frame,
        NumberOfFrames=len(planes),
        Rows=planes.shape[1],
        Columns=planes.shape[2],
        BitsAllocated=1,
    )
    dataset.add_new("PixelData", "OB", pack_bits(planes))
    return dataset


def make_structure_set(source, masks, affine=AFFINE, indices=None):
    """Return an RTSTRUCT of named `masks`, with contours midway between pixel centres."""

    def make_contours(mask):
        for index, plane in enumerate(np.moveaxis(mask, 2, 0)):
            for polygon in find_contours(np.pad(plane, 1), 0.5):
                position = index if indices is None else indices[index]
                points = np.column_stack([polygon[:-1] - 1, np.full(len(polygon) - 1, position)])
                yield make_dicom_item(
                    ContourGeometricType="CLOSED_PLANAR",
                    NumberOfContourPoints=len(points),
                    ContourData=[
                        f"{value:.3f}"
                        for value in nib.affines.apply_affine(RAS_TO_LPS @ affine, points).flat
                    ],
                )

    series = make_dicom_item(SeriesInstanceUID=source.SeriesInstanceUID)
    study = make_dicom_item(RTReferencedSeriesSequence=[series])
    return make_non_image(
        source,
        uid.RTStructureSetStorage,
        "RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[make_dicom_item(RTReferencedStudySequence=[study])],
        StructureSetROISequence=[
            make_dicom_item(
                ROINumber=number,
                ROIName=name,
                ReferencedFrameOfReferenceUID=source.FrameOfReferenceUID,
            )
            for number, name in enumerate(masks, 1)
        ],
        ROIContourSequence=[
            make_dicom_item(ReferencedROINumber=number, ContourSequence=list(make_contours(mask)))
            for number, mask in enumerate(masks.values(), 1)
        ],
    )
