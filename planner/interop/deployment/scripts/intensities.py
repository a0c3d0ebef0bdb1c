"""Converting an image's channels and values to those that the network takes."""

import numpy as np
from scipy import ndimage

from .geometry import Array, Settings

_MIN_DIVISOR = 1e-8
_MAX_8_BIT_VALUE = 300  # interpolation may overshoot 255


def conform_channels(array: Array, settings: Settings) -> Array:
    """Return `array` with the model's number of channels, or raise ValueError."""
    expected_count, is_2d = len(settings["channels"]), 1 in array.shape[1:]
    if is_2d and settings["is_volumetric"]:
        raise ValueError("The image is a single slice, but the model takes 3D volumes")
    if not np.isfinite(array).all():
        raise ValueError("The image has values that are not finite")
    if expected_count == 1 and (array == array[0]).all():
        array = array[:1]
    elif is_2d and (len(array), expected_count) == (1, 3):
        array = array.repeat(3, axis=0)
    if len(array) != expected_count:
        raise ValueError(
            f"The image has {len(array)} channel(s), but the model takes {settings['channels']}"
        )
    values = array[settings["8_bit_channels"]]
    maximum = values.max(initial=0)
    if maximum > _MAX_8_BIT_VALUE or (maximum <= 1 and (values % 1).any()):
        raise ValueError(f"The image's maximum is {maximum:g}, but the model takes 8-bit values")
    return array


def normalise_channels(array: Array, schemes: list[Settings]) -> Array:
    """Return a float32 copy of `array` with one of `schemes` applied to each channel."""
    normalised = np.array(array, np.float32, order="C")
    for channel, scheme in zip(normalised, schemes, strict=True):
        match scheme["scheme"]:
            case "zscore":
                is_masked = scheme["masked"] and array.any()
                region = ndimage.binary_fill_holes(array.any(axis=0)) if is_masked else slice(None)
                mean, std = channel[region].mean(dtype=float), channel[region].std(dtype=float)
                channel[region] = (channel[region] - mean) / max(std, _MIN_DIVISOR)
            case "ct":
                channel[:] = channel.clip(*scheme["clip"]) - scheme["mean"]
                channel /= max(scheme["std"], _MIN_DIVISOR)
            case "rescale":
                channel[:] = (channel - channel.min()) / max(np.ptp(channel), _MIN_DIVISOR)
            case "rgb":
                channel /= 255
    return normalised
