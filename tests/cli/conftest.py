import logging
import sys

import pytest

from siteadapt.cli import main as cli_main
from siteadapt.cli.terminal import progress_console


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs a command line, and returns its status, stdout and stderr."""

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["siteadapt", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli_main.main()
        return exit_info.value.code, *capsys.readouterr()

    yield run_cli
    # main() configures the whole process
    logging.getLogger("siteadapt").handlers.clear()
    logging.getLogger("siteadapt").setLevel(logging.NOTSET)
    progress_console.quiet = False
    cli_main.command_start_time.set(None)
