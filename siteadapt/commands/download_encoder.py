"""`download-encoder`: fetch the pretrained encoder, for a machine without internet."""

import logging
from pathlib import Path

from siteadapt.planner.reference.weights_file import (
    ENCODER_FILE,
    ENCODER_VARIABLE,
    copy_encoder_file,
    download_encoder_file,
)

log = logging.getLogger(__name__)


def download_encoder(*, to: str | Path | None = None) -> Path:
    """Download and verify the pretrained encoder, and return the path of its file.

    It goes into the Hugging Face cache, and with `to` also into that directory, which another
    machine can use through the environment variable SITEADAPT_ENCODER.
    """
    path = download_encoder_file()
    if to is None:
        return path
    copy_encoder_file(path, Path(to))
    log.info("On the machine without internet, set %s to this directory.", ENCODER_VARIABLE)
    return Path(to) / ENCODER_FILE
