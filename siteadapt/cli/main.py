"""The `siteadapt` command: parse the arguments, call the API function and print its result."""

import atexit
import inspect
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option, Typer, TyperException

import siteadapt
from siteadapt.cli.help_text import COMMAND_HELP, PROGRAM_HELP
from siteadapt.cli.outcomes import Outcome, print_outcome, run_and_report
from siteadapt.cli.parameters import declare_keyword, read_parameters
from siteadapt.cli.results import Arguments
from siteadapt.cli.terminal import configure_terminal, log_warning, print_result, reserve_stdout
from siteadapt.planner.runtime.plugins import has_loaded_plugins
from siteadapt.planner.runtime.process_settings import configure_allocator, configure_openmp
from siteadapt.planner.runtime.time_budget import command_start_time
from siteadapt.planner.runtime.version import VERSION


def run_process() -> None:
    """Call `main` with the settings that cannot be undone, in a process that only runs it."""
    statuses: list[int] = []
    atexit.register(_exit_without_teardown, statuses)  # so it runs after the libraries' handlers
    warnings.showwarning = log_warning
    if "--json" in sys.argv:
        reserve_stdout()
    try:
        main()
    except SystemExit as request:
        if isinstance(request.code, int):
            statuses.append(request.code)
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the reported outcome is final
        if "--json" in sys.argv:
            sys.stdout.flush()
            sys.stdout = sys.stderr  # for exit handlers


def _exit_without_teardown(statuses: Sequence[int]) -> None:
    """Skip freeing the modules, which takes up to a second once PyTorch is imported."""
    if statuses and not has_loaded_plugins():  # a plugin may rely on it to flush its files
        with suppress(OSError, ValueError):  # Python's own exit reports a closed stream
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(statuses[0])


def main() -> None:
    """Run the command in `sys.argv`, and exit with the status of its outcome."""
    command_start_time.set(time.monotonic())
    configure_openmp()
    configure_terminal()
    try:
        status = build_app(sys.argv[1:])(prog_name="siteadapt", standalone_mode=False)
    except TyperException as error:  # a usage error, which prints itself
        error.show()  # type: ignore[attr-defined]
        status = int(Outcome.INPUT_ERROR)
        if "--json" in sys.argv:
            print_outcome(Outcome.INPUT_ERROR, [error.format_message()], {})
    sys.exit(status)


def build_app(arguments: Collection[str]) -> Typer:
    """Return the Typer app. Only commands that occur in `arguments` get their parameters."""
    app = Typer(
        help=PROGRAM_HELP,
        callback=_declare_program_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for function_name, summary in COMMAND_HELP.items():
        name = function_name.replace("_", "-")
        callback = _make_callback(function_name) if name in arguments else lambda: None
        app.command(name, help=summary)(callback)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(f"siteadapt {VERSION}")
        raise Exit


def _declare_program_options(
    version: Annotated[
        bool,
        Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass


_COMMON_OPTIONS = (
    declare_keyword(
        "plugin_paths",
        Annotated[
            list[Path] | None,
            Option(
                "--plugin",
                metavar="FILE",
                help="A Python file that registers networks or methods; may be repeated.",
            ),
        ],
        None,
    ),
    declare_keyword(
        "as_json", Annotated[bool, Option("--json", help="Print the result as JSON.")], False
    ),
    declare_keyword(
        "is_quiet",
        Annotated[bool, Option("--quiet", help="Print no progress, only results and problems.")],
        False,
    ),
)


def _make_callback(command: str) -> Callable[..., None]:
    """Return a function with Typer's form of the signature of `siteadapt.<command>`."""
    parameters = read_parameters(siteadapt.get_module_name(command), command)
    parameters.pop("plugins", None)  # --plugin loads them for every command

    def run_command(
        plugin_paths: list[Path] | None, as_json: bool, is_quiet: bool, **values: Any
    ) -> None:
        configure_terminal(is_quiet)
        configure_allocator()

        def read_arguments() -> Arguments:
            arguments = {
                name: convert(value) if (convert := parameters[name].convert) else value
                for name, value in values.items()
                if value is not None
            }
            if plugin_paths:
                siteadapt.load_plugins(plugin_paths)
            return arguments

        raise Exit(int(run_and_report(command, read_arguments, as_json)))

    declarations = [parameter.declaration for parameter in parameters.values()]
    signature = inspect.Signature([*declarations, *_COMMON_OPTIONS])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    run_command.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
    return run_command
