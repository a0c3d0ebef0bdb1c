"""Make a checkout importable whose symbolic links are text files, as Git creates on Windows."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def _import_linked_package(name: str) -> None:
    link = Path(__file__).with_name(name)
    if link.is_file():
        directory = (link.parent / link.read_text("ascii").strip()).resolve()
        spec = spec_from_file_location(f"siteadapt.{name}", directory / "__init__.py")
        assert spec is not None and spec.loader is not None
        package = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(package)
        setattr(sys.modules["siteadapt"], name, package)


_import_linked_package("planner")
_import_linked_package("adaptation")
