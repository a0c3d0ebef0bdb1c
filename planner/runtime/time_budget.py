"""A command's budget (minutes of wall time, or steps per network), and how it is divided."""

import logging
import math
import time
from contextvars import ContextVar

from siteadapt.planner.runtime.errors import InputError

log = logging.getLogger(__name__)

# Fractions of --minutes that are reserved for the work after training.
CALIBRATION_TIME_FRACTION = 0.06  # train-source: thresholds, held-out scores and calibration
SELECT_CALIBRATION_TIME_FRACTION = 0.02  # select: no thresholds
MIN_COMPARISON_TIME_FRACTION = 0.08  # adapt: beside a fast GPU, the work on the CPU dominates
# Fractions of the time that remains for calibration.
THRESHOLD_TIME_FRACTION = 0.5  # searching object thresholds
# Fractions of the training time.
TEACHER_TIME_FRACTION = 0.25  # adapt: choosing corrections and computing pseudo-labels
MAX_SEARCH_TIME_FRACTION = 0.15  # measured, for choosing corrections
MAX_LABELLING_TIME_FRACTION = 0.25  # measured, for all rounds of pseudo-labels
MIN_TIME_FRACTION_AFTER_FIRST_STEP = 0.25  # the first step includes a method's preparation
# Fractions of a training step.
NETWORK_TIME_FRACTION = 0.75  # the rest is the batch, the loss and the optimiser
# Ratios of work, for budgets in steps.
CALIBRATION_TILES_PER_PATCH = 0.1  # inference tiles for calibration, per training patch
SEARCH_TILES_PER_PATCH = 0.4  # inference tiles for the teacher's choice of a correction, likewise
PSEUDO_LABEL_TILES_PER_PATCH = 0.4  # inference tiles for the teacher's pseudo-labels, likewise
SELF_LABELLING_TILES_PER_PATCH = 0.2  # inference tiles for the pseudo-labels of a head, likewise
EQUAL_WORK_STEP_RATIO = 0.4  # adaptation steps per source training step of equal work
TILES_PER_TRAINED_PATCH = 3  # inference tiles that take the time of one training patch
# The reference model's work in train-source, in the unit of `planning.budget`.
REFERENCE_WORK_FRACTION = 0.33  # of the command's
MIN_REFERENCE_WORK, MAX_REFERENCE_WORK = 3e6, 4e7  # about 140 and 1,800 views
HOLDOUT_WORK_FRACTION = 0.15  # of the reference's, for encoding held-out scans
# The work of adapt's other stages, as fractions of the work of training the U-Net.
ENCODING_WORK_RATIO = 0.3  # the reference's predictions of the target scans
NEW_HEAD_WORK_RATIO = 0.6  # a head for a model without one, or on labelled target scans
BLEND_HEAD_WORK_RATIOS = (0.4, 2.0)  # the range for self-training the head of a blend
VALIDATION_WORK_RATIO = 0.2  # comparing the models before and after

_MIN_TRAINING_FRACTION = 0.25  # of --minutes, however slow reading is
_SHUTDOWN_SECONDS = 1.0  # saving the model and exiting the interpreter
_DEFAULT_MINUTES_RANGE = (5, 60)

# The command line sets this before its imports, so that they count against --minutes.
command_start_time: ContextVar[float | None] = ContextVar("command_start_time", default=None)


def compute_default_minutes(seconds: float) -> int:
    """Return the default budget for work that takes about `seconds`."""
    minimum, maximum = _DEFAULT_MINUTES_RANGE
    return min(max(round(seconds / 60), minimum), maximum)


class TimeBudget:
    """Tracks the seconds that a command has used, across interruptions."""

    def __init__(self, minutes: float | None, steps: int | None) -> None:
        if minutes is not None and steps is not None:
            raise InputError("--minutes and --steps", "exclude each other", "Give one of them")
        if minutes is not None and not 0 < minutes < math.inf:
            raise InputError("--minutes", f"is {minutes}", "Give a number above 0")
        if steps is not None and steps < 1:
            raise InputError("--steps", f"is {steps}", "Give a whole number above 0")
        self.minutes = minutes
        self.steps = steps
        self._start_time = command_start_time.get() or time.monotonic()
        command_start_time.set(None)  # a later budget of the same process starts at its creation

    @property
    def is_unspecified(self) -> bool:
        return self.minutes is None and self.steps is None

    def set_default_minutes(self, minutes: float) -> None:
        """Start a budget of `minutes` now, for a user who gave none."""
        self.minutes = minutes
        self.set_elapsed_seconds(0)
        log.info("No budget was given, so it is %g minutes (--minutes sets another).", minutes)

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def set_elapsed_seconds(self, seconds: float) -> None:
        self._start_time = time.monotonic() - seconds

    def get_remaining_seconds(self) -> float:
        """Return the seconds until the budget ends, which are infinite for a budget in steps."""
        return 60 * (self.minutes or math.inf) - self.get_elapsed_seconds() - _SHUTDOWN_SECONDS

    def get_training_seconds(self, reserved_seconds: float = 0.0) -> float:
        """Return the remaining seconds less `reserved_seconds`, but at least the minimum."""
        return max(
            self.get_remaining_seconds() - reserved_seconds, self._get_min_training_seconds()
        )

    def get_reserved_seconds(self, fraction: float) -> float:
        """Return `fraction` of the whole budget in seconds, or 0 for a budget in steps."""
        return fraction * 60 * (self.minutes or 0)

    def compute_deadline(
        self, network_count: int, finished_count: int, reserved_seconds: float = 0.0
    ) -> float:
        """Return the elapsed seconds at which the next network's training ends.

        The unfinished networks get equal parts of the remaining time less `reserved_seconds`.
        """
        available_seconds = self.get_remaining_seconds() - reserved_seconds
        seconds = available_seconds / (network_count - finished_count)
        min_seconds = self._get_min_training_seconds() / network_count
        if seconds < min_seconds:
            log.warning("Reading and scoring leave too little of --minutes; this will run over.")
        return self.get_elapsed_seconds() + max(seconds, min_seconds)

    def _get_min_training_seconds(self) -> float:
        return _MIN_TRAINING_FRACTION * 60 * (self.minutes or math.inf)
