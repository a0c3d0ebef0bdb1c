"""Parse channel numbers, sequences, label affixes, raters and split names out of file names."""

import re
import unicodedata
from collections.abc import Collection

MAX_CHANNEL_FILES = 32  # higher numbers are frame indices, case ids or years

# In order of precedence. The later ones are those of CVAT, labelme, Supervisely and MMSegmentation.
IMAGE_DIRECTORIES = ("images", "imagestr", "image", "imgs", "img", "jpegimages", "img_dir")
LABEL_DIRECTORIES = ("labels", "labelstr", "label", "masks", "mask", "segmentations", "gt")
# These hold labels only beside scans; a dataset itself may be named `segmentation`.
SIBLING_LABEL_DIRECTORIES = (
    *(*LABEL_DIRECTORIES, "segmentation", "seg", "segs", "gts", "ground_truth", "groundtruth"),
    *("segmentationclasspng", "segmentationclass", "masks_machine", "ann_dir"),
    *("annotations", "annotation"),
)

_CHANNEL_STEM = re.compile(r"(.+)_(\d{4})")
_LABEL_WORDS = "masks?|seg|segm|segmentation|labels?|labelmap|gt|manual1?|annotation"
_IMAGE_WORDS = "image|img|volume|vol"
_MASK_WORD = re.compile(
    r"[a-z]*masks?|[ad]?segs?|segm|probseg|segmentations?|labels?(?:tr|ts|maps?)?|annotations?"
    r"|(?:ground)?truth|predictions?|contours?|outlines?|flows"
)
_AMBIGUOUS_MASK_WORDS = {"gt", "manual", "pred"}  # as a name's prefix they may denote a cohort
_FILLER_WORD = re.compile(
    rf"{_LABEL_WORDS}|{_IMAGE_WORDS}|[ad]?segs?|segmentations|annotations|rois?|contours|structures"
    r"|organs|ground|(?:ground)?truth|final|nii|gz"
)
# Each key is the name under which the spellings of a sequence match.
_SEQUENCES = {
    "t1ce": r"t1w?[_ -]?(?:ce|c|gd|gad|km|post|contrast)|ce[_ -]?t1w?",
    "flair": r"(?:t2w?[_ -]?)?flair|t2f",
    "t2star": r"t2[_ -]?(?:starw?|\*)",
    "t1": r"t1(?:w|n|[_ -]?pre)?|mprage",
    "t2": r"t2w?",
    "pd": r"pdw?",
}
_SEQUENCE = re.compile(
    r"(?<![^\W_])(?:"
    + "|".join(f"(?P<{name}>{pattern})" for name, pattern in _SEQUENCES.items())
    + r"|adc|dwi|hbv|b\d{2,4}|dce|swi|stir|ktrans|tof|mra|cbf|cbv|tmax|ct|cta|ncct|cbct|ctres|mri?"
    r"|pet|pt|suv|spect|arterial|venous|portal|delayed|dapi|gfp|rfp|brightfield)(?![^\W_])"
)
_IMAGE_WORD = re.compile(rf"{_IMAGE_WORDS}|imaging|scan|data|raw|dicom|dcm|us")
_ANATOMY_WORD = re.compile(
    r"(?:tumou?r|lesion|nodule|cyst|o?edema|necrosis|[gcpi]tv[a-z]?|liver|spleen|kidney|pancreas"
    r"|stomach|o?esophagus|duodenum|colon|bowel|rectum|(?:gall)?bladder|prostate|gland|uterus"
    r"|lung|heart|aorta|artery|vein|vessel|ventricle|atrium|myocardium|trachea|brain(?:stem)?"
    r"|cord|hippocampus|parotid|mandible|femur|vertebrae?|rib|bone|muscle|body|disc|cup)s?"
)
_RATER_WORDS = (
    "rater|reader|observer|obs|annotator|expert|radiologist|pathologist|grader|reviewer|doctor"
    "|physician|clinician|user"
)
_RATER = re.compile(
    rf"(?<![^\W_])(?:(?:{_RATER_WORDS}|annotation|manual)[_ -]?\d\d?|rad[_ -]?\d"
    rf"|(?:{_RATER_WORDS})(?-i:[A-Z])"
    rf"|(?:{_RATER_WORDS}|dr)[_ .-]+(?!(?:{_LABEL_WORDS})\b)[^\W\d_]+"
    rf"|\d(?:st|nd|rd|th)[_ -]?(?:ho|manual|{_RATER_WORDS}))(?![^\W_])",
    re.IGNORECASE,
)
# What Cellpose, labelme, ilastik, 3D Slicer and TotalSegmentator save beside scans and labels.
_BY_PRODUCT = re.compile(
    r"(?:^|[_ .-])(?:flows|dp|cp_(?:masks|output|outlines)|outlines|(?:label_)?viz|overlay"
    r"|preview(?:_total)?|thumb(?:nail)?|screenshot|snapshot|scene|probabilities|uncertainty)$",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(
    r"[-?.\u2013\u2014]*|#?n[/.]?a\.?|<na>|nan|none|null|unknown|missing|tbd|#[a-z/0]+[!?]"
    r"|anon|anonymous|anonymi[sz]ed"
)
_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?|held[_ -]?out|hold[_ -]?out)"
    r"|(?P<val>val|valid|validation))(?:[_ -]?(?:set|data|dataset|cases|\d|[ab]))?"
)


def casefold_name(name: str) -> str:
    """Return `name` as a file system compares it that ignores case and Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def compute_name_key(name: str) -> str:
    """Return the key under which names match despite letter case, spacing and Unicode form."""
    text = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "", text)


def split_channel(stem: str) -> tuple[str, int | None]:
    """Split `a_0001` into ("a", 1). A stem without a channel number gives (stem, None)."""
    match = _CHANNEL_STEM.fullmatch(stem)
    if match and int(match[2]) < MAX_CHANNEL_FILES:
        return match[1], int(match[2])
    return stem, None


def has_channel_numbers(stems: Collection[str], label_stems: Collection[str]) -> bool:
    """Whether numbers denote channels, as in `a_0000`, `a_0001`, and not cases or frames."""
    parts = {stem: split_channel(stem) for stem in stems}
    numbered = {stem: part for stem, part in parts.items() if part[1] is not None}
    labels = {compute_label_key(stem) for stem in label_stems}
    if any(compute_label_key(stem) in labels for stem, (_, number) in numbered.items() if number):
        return False
    if any(compute_label_key(base) in labels for base, _ in numbered.values()):
        return True
    numbers = {number for _, number in numbered.values()}
    max_channel_count = (
        4 if len({base for base, _ in numbered.values()}) == 1 else MAX_CHANNEL_FILES - 1
    )
    return 0 in numbers and len(numbers) <= max_channel_count


def compute_label_key(stem: str) -> str:
    """Return the key that pairs an image with its label: `a` for both `a_img` and `A_mask`."""
    stem = re.sub(r"\.nii(\.gz)?(?=$|[_ -])", "", stem, flags=re.IGNORECASE)  # from 3D Slicer
    return _strip_affixes(f"{_LABEL_WORDS}|{_IMAGE_WORDS}", stem)


def is_label_name(stem: str) -> bool:
    return _strip_affixes(_LABEL_WORDS, stem) != casefold_name(stem)


def find_mask_words(name: str) -> set[str]:
    """Return the words in a file or directory name that denote a mask."""
    words = re.findall("[a-z]+", re.sub("label[_ -]?free", "", name.lower()))
    mask_words = set(filter(_MASK_WORD.fullmatch, words))
    candidates = words if name[:1].isdigit() else words[1:]
    return mask_words | _AMBIGUOUS_MASK_WORDS.intersection(candidates)


def has_mask_word_suffix(name: str) -> bool:
    return name.lower().endswith(tuple(find_mask_words(name)))


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\s_./-]+", unicodedata.normalize("NFC", name))


def is_filler_word(word: str) -> bool:
    """Return whether `word` only says that a file is an image or a label."""
    return bool(_FILLER_WORD.fullmatch(word.lower()))


def find_sequence_name(name: str) -> str | None:
    """Return the usual name of the sequence in `name`, such as `t1ce` for `4 T1_Gd`."""
    matches = [match.lastgroup or match[0] for match in _SEQUENCE.finditer(name.lower())]
    return min(matches, key=lambda match: match in ("mr", "mri"), default=None)


def get_sequence_prefix(name: str) -> str:
    """Return the words before the first sequence in `name`, or "" if it has none."""
    match = _SEQUENCE.search(name.lower())
    return "_".join(split_words(name[: match.start()])) if match else ""


def get_sequence_key(name: str) -> str:
    """Return the usual spelling of a name that is a sequence and nothing else, or else `name`."""
    match = _SEQUENCE.fullmatch(name.lower())
    return (match.lastgroup or match[0]) if match else name


def split_sequence(stem: str) -> tuple[str, str | None]:
    """Split `a_t1_ce` into ("a", "t1_ce"). A stem without a final sequence gives (stem, None)."""
    for match in re.finditer(r"(?<=[^\W_])[_ .-]+", stem):
        if _SEQUENCE.fullmatch(stem[match.end() :].lower()):
            return stem[: match.start()], stem[match.end() :]
    return stem, None


def is_image_name(name: str) -> bool:
    """Return whether `name` has a sequence or a word such as `image`."""
    return bool(find_sequence_name(name)) or any(
        map(_IMAGE_WORD.fullmatch, split_words(name.lower()))
    )


def is_anatomy_name(name: str) -> bool:
    return any(map(_ANATOMY_WORD.fullmatch, re.findall("[a-z]+", name.lower())))


def split_rater(name: str) -> tuple[str | None, str]:
    """Split `liver_rater2` into ("rater2", "liver_"). The rater is None if there is none."""
    match = _RATER.search(name)
    return match and "_".join(split_words(match[0])), _RATER.sub("", name)


def is_by_product_name(stem: str) -> bool:
    return bool(_BY_PRODUCT.search(stem))


def strip_by_product_suffix(stem: str) -> str:
    """Return `a` for `a_flows`, the name of a file that a tool has derived from `a`."""
    return _BY_PRODUCT.sub("", stem)


def is_placeholder(text: str) -> bool:
    """Return whether `text` stands for a missing id, as `n/a` and `#REF!` do."""
    return bool(_PLACEHOLDER.fullmatch(text.lower()))


def classify_split(name: str) -> str | None:
    """Return "train", "val" or "test" for a name such as `Training` or `test_set`."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return match.lastgroup if match else None


def get_training_site(held_out_site: str) -> str:
    return held_out_site.rpartition("-")[0]


def _strip_affixes(words: str, stem: str) -> str:
    return re.sub(rf"^(?:{words})(?:[_ .-]|(?=\d))|[_ .-](?:{words})$", "", casefold_name(stem))
