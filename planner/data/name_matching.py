"""Compare the names of channels and structures."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

from siteadapt.planner.data.filenames import casefold_name, get_sequence_key

# Names that tools generate, names of no particular content, and nnU-Net's normalisation keywords.
_GENERIC_NAME = re.compile(
    r"(channel|chan|ch|modality|image|img|scan|input|segment|segmentation|label|class|structure"
    r"|region|roi|mask|object|foreground|fg|unused|red|green|blue|r|g|b|rgb|gr[ae]y(scale)?"
    r"|mri?|ct|nonorm|zscore|rescaleto|rgbto)?\d*"
)
_B_VALUE = re.compile(r"b\d+")  # of a diffusion-weighted channel
_SIDES = dict.fromkeys(("l", "lt", "left"), "left") | dict.fromkeys(("r", "rt", "right"), "right")
_HEX_COLOUR = re.compile(r"#[0-9a-f]{6}")


def normalise_name(name: str) -> str:
    """Return `name` without letter case, spacing, punctuation and Unicode form."""
    return "".join(_split_words(name))


@lru_cache(maxsize=4096)
def compute_structure_key(name: str) -> str:
    """Return the key that `Kidney_L`, `KidneyLeft` and `left kidney` share."""
    words = _split_words(re.sub(r"(?<=[a-z])(?=(?:Left|Right|[LR]t?)$)", " ", name.strip()))
    sides = [_SIDES[word] for word in words if word in _SIDES]
    return "".join([word for word in words if word not in _SIDES] + sides) or name


def is_generic_name(name: str) -> bool:
    """Whether `name` says nothing about the content, so that it contradicts no other name."""
    key = normalise_name(name)
    is_generic = _GENERIC_NAME.fullmatch(key) and not _B_VALUE.fullmatch(key)
    return bool(is_generic or _HEX_COLOUR.fullmatch(name))


def count_specific_names(names: Sequence[str]) -> int:
    return sum(not is_generic_name(name) for name in names)


def pair_equal_names(actual: Sequence[str], expected: Sequence[str]) -> dict[int, int]:
    """Map indices of `actual` to those of equal names in `expected`. Repeats pair in order."""
    keys: list[Callable[[str], Hashable]] = [
        str,
        normalise_name,
        lambda name: tuple(sorted(_split_words(name))),  # kidney_left is "left kidney"
        compute_structure_key,
        get_sequence_key,
    ]
    pairs: dict[int, int] = {}
    for key in keys:
        candidates: dict[Hashable, list[int]] = {}
        for index in sorted(set(range(len(expected))) - set(pairs.values())):
            candidates.setdefault(key(expected[index]), []).append(index)
        for index, name in enumerate(actual):
            if index not in pairs and (indices := candidates.get(key(name))):
                pairs[index] = indices.pop(0)
    return pairs


def find_channel_order(actual: Sequence[str], expected: Sequence[str]) -> tuple[int, ...] | None:
    """Return the index in `actual` of each expected channel, or None if the names contradict.

    Both have the same length. Generic names without an equal take the remaining positions.
    """
    order = {new: stored for stored, new in pair_equal_names(actual, expected).items()}
    unpaired_actual = [index for index in range(len(actual)) if index not in order.values()]
    unpaired_expected = [index for index in range(len(expected)) if index not in order]
    if count_specific_names([actual[index] for index in unpaired_actual]) and count_specific_names(
        [expected[index] for index in unpaired_expected]
    ):
        return None
    order.update(zip(unpaired_expected, unpaired_actual, strict=True))
    return tuple(order[index] for index in range(len(expected)))


def _split_words(name: str) -> list[str]:
    text = casefold_name(unicodedata.normalize("NFKC", name)).strip()
    # T2* is not T2, and CD4+ is not CD4-.
    text = re.sub(r"\+$", " plus", text.replace("*", " star "))
    return re.findall(r"[^\W_]+", text)
