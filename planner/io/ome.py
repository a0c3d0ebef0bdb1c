"""Parse OME-XML metadata, which may be in a companion file and describe several TIFF files."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from siteadapt.planner.io.formats import is_tiff, list_directory_files
from siteadapt.planner.runtime.errors import InputError


@dataclass(frozen=True)
class OmeImage:
    """The image that a TIFF file belongs to.

    `files` hold its planes. `companion` is the metadata file, if that is another file.
    `companion_xml` is that file's document, reduced to this image, if it is needed to read it.
    """

    attributes: dict[str, str]
    files: list[Path]
    companion: Path | None = None
    companion_xml: str | None = None


def read_ome_image(path: Path) -> OmeImage | None:
    """Return the image that `path` belongs to, or None if the TIFF file has no OME metadata."""
    root = _read_tiff_xml(path)
    if root is None:
        return None
    binary_only = root.find("{*}BinaryOnly")
    if binary_only is None:
        files = _list_data_files(root, path)
        # A single file keeps its former name in the metadata when it is renamed.
        return OmeImage(_get_pixel_attributes(root), files if len(files) > 1 else [path])
    companion = path.parent / binary_only.get("MetadataFile", "")
    if not companion.is_file():
        cause = f"lacks its OME metadata file {companion.name}"
        raise InputError(path, cause, "Put the two in one directory")
    root = _read_tiff_xml(companion) if is_tiff(companion) else None
    root = ElementTree.parse(companion).getroot() if root is None else root
    for image in root.findall("{*}Image"):
        if path not in _list_data_files(image, path):
            root.remove(image)
    attributes, files = _get_pixel_attributes(root), _list_data_files(root, path)
    if not files:
        cause = f"is not listed in its OME metadata file {companion.name}"
        raise InputError(path, cause, "Restore the file's original name")
    if attributes.get("SizeZ") == attributes.get("SizeC") == "1":
        return OmeImage(attributes, [path], companion)  # a time point is a 2D image by itself
    return OmeImage(attributes, files, companion, ElementTree.tostring(root, "unicode"))


def find_first_file(directory: Path) -> Path | None:
    """Return the first file of the multi-file OME-TIFF image that `directory` holds, if any."""
    paths = [path for path in list_directory_files(directory) if is_tiff(path)]
    image = read_ome_image(paths[0]) if len(paths) > 1 else None
    return image.files[0] if image and set(image.files) >= set(paths) else None


def _read_tiff_xml(path: Path) -> Element | None:
    import tifffile

    with tifffile.TiffFile(path) as file:
        return ElementTree.fromstring(file.ome_metadata) if file.ome_metadata else None


def _get_pixel_attributes(root: Element) -> dict[str, str]:
    pixels = root.find(".//{*}Pixels")
    return {} if pixels is None else pixels.attrib


def _list_data_files(element: Element, path: Path) -> list[Path]:
    names = (uuid.get("FileName") for uuid in element.iterfind(".//{*}TiffData/{*}UUID"))
    return [path.parent / name for name in dict.fromkeys(names) if name]
