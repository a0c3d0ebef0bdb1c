"""Decoding the SVG panels of a report."""

import base64
import io
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
from PIL import Image


def find_elements(uri, tag):
    root = ElementTree.fromstring(unquote(uri.partition(",")[2]))
    return root.findall(f".//{{*}}{tag}")


def read_texts(uri):
    return [element.text for element in find_elements(uri, "text") if element.text]


def read_layer(uri, index):
    """Return RGBA pixels. Index 0 is the scan, if there is one, and -1 the contours."""
    content = base64.b64decode(find_elements(uri, "image")[index].get("href").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGBA"))


def read_contour_colours(uri):
    pixels = read_layer(uri, -1)
    opaque = np.unique(pixels[pixels[..., 3] == 255], axis=0)
    return {"#" + colour[:3].tobytes().hex() for colour in opaque}
