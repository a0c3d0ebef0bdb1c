"""Finding, downloading and verifying the pretrained encoder's weights. Imports no PyTorch."""

import logging
import os
import shutil
from functools import cache
from pathlib import Path

from siteadapt.planner.runtime.atomic import stage_atomic_write
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.hashing import compute_checksum

log = logging.getLogger(__name__)

PRETRAINED_ENCODER = "facebook/dinov2-small"
ENCODER_FILE = "dinov2-small.safetensors"
ENCODER_VARIABLE = "SITEADAPT_ENCODER"  # a directory with ENCODER_FILE, or "none"

_HUB_FILE = "model.safetensors"
_SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
_DOWNLOAD_REMEDY = (
    "Run `siteadapt download-encoder --to DIR` on a machine with internet, copy DIR, and set "
    f"{ENCODER_VARIABLE}=DIR"
)


def find_encoder_file() -> Path | None:
    """Return the verified weights, downloading them on first use, or None if unavailable."""
    setting = os.environ.get(ENCODER_VARIABLE)
    if setting == "none":
        return None
    if setting:
        return verify_encoder_file(Path(setting).expanduser() / ENCODER_FILE)
    return _try_download()


def download_encoder_file() -> Path:
    """Return the verified weights in the Hugging Face cache. A cache hit makes no request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    path = try_to_load_from_cache(PRETRAINED_ENCODER, _HUB_FILE)
    if not isinstance(path, str):
        log.info("Downloading the encoder %s (88 MB) from Hugging Face.", PRETRAINED_ENCODER)
        try:
            path = hf_hub_download(PRETRAINED_ENCODER, _HUB_FILE, token=False)
        except Exception as error:  # the client raises the errors of its HTTP library too
            cause = f"cannot be downloaded ({type(error).__name__})"
            raise InputError(PRETRAINED_ENCODER, cause, _DOWNLOAD_REMEDY) from error
    return verify_encoder_file(Path(path))


def verify_encoder_file(path: Path, remedy: str = _DOWNLOAD_REMEDY) -> Path:
    """Return `path` if it holds the expected weights, and raise `InputError` otherwise."""
    if not path.is_file():
        raise InputError(path, "does not exist", remedy)
    if compute_checksum(path) != _SHA256:
        cause = f"is not the encoder {PRETRAINED_ENCODER}: its checksum differs"
        raise InputError(path, cause, f"Delete it. {remedy}")
    return path


def copy_encoder_file(path: Path, directory: Path) -> None:
    with stage_atomic_write(directory / ENCODER_FILE) as temporary_path:
        shutil.copyfile(path, temporary_path)


@cache
def _try_download() -> Path | None:
    try:
        return download_encoder_file()
    except InputError as error:
        log.warning("%s", error)
        return None
