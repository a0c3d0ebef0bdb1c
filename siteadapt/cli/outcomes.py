"""Running a command, and reporting how it ended: as text or JSON, and as the exit status."""

import gc
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from enum import IntEnum
from typing import Any

import siteadapt
from siteadapt.cli.results import Arguments, make_result_document, show_result
from siteadapt.cli.terminal import print_json
from siteadapt.planner.runtime.errors import InputError, PartialSuccessError
from siteadapt.planner.runtime.signals import Terminated, has_saved_checkpoint, raise_on_sigterm

log = logging.getLogger(__name__)


class Outcome(IntEnum):
    """The exit statuses. The lower-case name is `outcome` in the JSON object."""

    SUCCESS = 0
    INTERNAL_ERROR = 1
    INPUT_ERROR = 2
    PARTIAL_SUCCESS = 3
    DRIFT_ALERT = 4
    INTERRUPTED = 130  # 128 + SIGINT, as shells report it
    TERMINATED = 143  # 128 + SIGTERM


def run_and_report(command: str, read_arguments: Callable[[], Arguments], as_json: bool) -> Outcome:
    """Call `siteadapt.<command>(**read_arguments())`, and print its result and its problems."""
    document: dict[str, object] = {}
    problems: Sequence[object]
    try:
        with raise_on_sigterm(), redirect_stdout(sys.stderr) if as_json else nullcontext():
            arguments = read_arguments()
            try:
                with _import_command(command) as function:
                    result = function(**arguments)
                problems = getattr(result, "problems", ())
            except PartialSuccessError as error:
                result, problems = error.result, error.problems
            outcome = _classify_result(command, result, bool(problems))
            if as_json:
                document = make_result_document(command, result, arguments)
            else:
                show_result(command, result, arguments)
    except InputError as error:
        outcome, problems = Outcome.INPUT_ERROR, error.problems
    except KeyboardInterrupt as interrupt:
        is_sigterm = isinstance(interrupt, Terminated)
        outcome = Outcome.TERMINATED if is_sigterm else Outcome.INTERRUPTED
        name = "SIGTERM" if is_sigterm else "SIGINT"
        problems = [f"{name} stopped the command. Repeat it to resume."]
        document["checkpoint_saved"] = has_saved_checkpoint(interrupt)
    except BrokenPipeError:  # Typer exits silently when a reader such as `head` has finished
        raise
    except Exception as error:
        log.exception("An internal error occurred.")
        outcome, problems = Outcome.INTERNAL_ERROR, [f"{type(error).__name__}: {error}"]
    for problem in problems:
        log.error("%s", problem)
    if as_json:
        print_outcome(outcome, problems, document)
    return outcome


def print_outcome(
    outcome: Outcome, problems: Sequence[object], document: Mapping[str, object]
) -> None:
    """Print `document` as JSON, with the keys that every command has."""
    print_json({**document, "outcome": outcome.name.lower(), "problems": list(map(str, problems))})


@contextmanager
def _import_command(command: str) -> Iterator[Callable[..., Any]]:
    """Yield the API function, and keep the garbage collector off its modules' objects."""
    gc.disable()
    try:
        function = getattr(siteadapt, command)
        gc.freeze()
        gc.enable()
        yield function
    finally:
        gc.enable()
        gc.unfreeze()


def _classify_result(command: str, result: object, has_problems: bool) -> Outcome:
    if getattr(result, "has_alert", False):
        return Outcome.DRIFT_ALERT
    if not has_problems:
        return Outcome.SUCCESS
    return Outcome.INPUT_ERROR if command == "check" else Outcome.PARTIAL_SUCCESS
