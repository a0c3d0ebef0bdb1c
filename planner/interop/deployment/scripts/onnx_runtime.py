"""Prediction with ONNX Runtime."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime

from .geometry import Array, Image
from .image_files import read_image, write_mask
from .pipeline import segment_image


class OnnxPredictor:
    """Segments images with the export in `directory`, on a GPU where ONNX Runtime has one."""

    def __init__(self, directory: str | Path) -> None:
        self.settings = json.loads(Path(directory, "pipeline.json").read_bytes())
        available = onnxruntime.get_available_providers()
        providers = [p for p in ("CUDAExecutionProvider", "CPUExecutionProvider") if p in available]
        sessions = (
            onnxruntime.InferenceSession(Path(directory, f"{name}.onnx"), providers=providers)
            for name in self.settings["networks"]
        )
        self._networks = [partial(_run_session, session) for session in sessions]

    def segment_image(self, image: Image) -> Array:
        """Return the (slice, row, column) mask of `image`."""
        return segment_image(image, self.settings, self._networks)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the mask of one scan.")
    parser.add_argument("images", nargs="+", type=Path, help="A file per channel, or one of all.")
    parser.add_argument("--out", required=True, type=Path, help="The mask file.")
    parser.add_argument(
        "--voxel-size", nargs="+", type=float, help="[slice] row column, in mm, for PNG or TIFF."
    )
    arguments = parser.parse_args()
    predictor = OnnxPredictor(Path(__file__).parents[1])
    try:
        image = read_image(arguments.images, predictor.settings, arguments.voxel_size)
        write_mask(predictor.segment_image(image), arguments.images[0], arguments.out)
    except (ValueError, OSError) as error:
        parser.error(str(error))


def _run_session(session: Any, patch: Array) -> Array:
    return session.run(["logits"], {"image": patch})[0]
