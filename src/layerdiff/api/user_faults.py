"""Runs the files in which users register faults of their own."""

import os
import sys
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader

from layerdiff.errors import InputError
from layerdiff.untrusted import user_path


def load_fault_files(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Like an import, each file runs once in a process."""
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = user_path(given).resolve()
        name = f"layerdiff-faults:{path}"
        if name in sys.modules:
            continue
        loader = SourceFileLoader(name, str(path))
        specification = spec_from_loader(name, loader)
        if specification is None or not path.is_file():
            raise InputError(f"The faults file {given} does not exist. Check the path.")
        module = sys.modules[name] = module_from_spec(specification)
        try:
            loader.exec_module(module)
        except (Exception, SystemExit) as error:  # it is the user's code, so their input is what failed
            del sys.modules[name]
            raise InputError(f"The faults file {given} raised {type(error).__name__}: {error}. Correct it.") from error
