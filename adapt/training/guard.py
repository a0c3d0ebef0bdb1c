"""The guard's decision, as a model's history records it."""

from collections.abc import Mapping
from typing import Any

GUARD_PASSED, GUARD_REVERTED = "passed", "reverted"


def describe_guard_intervention(details: Mapping[str, Any]) -> str | None:
    """Return a clause that continues "the guard ...", from the `details` of a history event.

    Return None if the guard did not run or accepted the adapted weights.
    """
    action = details.get("guard")
    if action == GUARD_REVERTED:
        return "kept the weights from before adapting, as nothing showed the new ones to be better"
    return None if action in (None, GUARD_PASSED) else str(action)  # format 1 stored the clause
