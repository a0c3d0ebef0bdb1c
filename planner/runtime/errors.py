"""The exception for invalid input, and its problems."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Problem:
    """An error's cause and remedy. `subject` is the name of the file, case or option."""

    subject: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}. {self.remedy}."


class InputError(Exception):
    """An input or an argument is invalid. The command line prints `problems` and exits with 2."""

    def __init__(self, subject: str | Path, cause: str, remedy: str) -> None:
        super().__init__(subject, cause, remedy)
        self.problems: tuple[Problem, ...] = (Problem(str(subject), cause, remedy),)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class PartialSuccessError(InputError):
    """Some inputs failed, and `result` is that of the others. The command line exits with 3."""

    result: Any


def raise_problems(problems: Iterable[Problem], partial_result: object = None) -> None:
    """Raise one error that lists every problem, if there is any.

    With the `partial_result` of the inputs that succeeded, it is a `PartialSuccessError`.
    """
    unique = tuple(dict.fromkeys(problems))
    if unique:
        error_type = InputError if partial_result is None else PartialSuccessError
        error = error_type(unique[0].subject, unique[0].cause, unique[0].remedy)
        error.problems = unique
        if isinstance(error, PartialSuccessError):
            error.result = partial_result
        raise error


@contextmanager
def collect_problems(problems: list[Problem]) -> Iterator[None]:
    """Catch an `InputError` and append its problems to `problems`, so that a loop continues."""
    try:
        yield
    except InputError as error:
        problems.extend(error.problems)
