"""Finds the headers and the libraries of a llama.cpp build."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from layerdiff.errors import InputError
from layerdiff.untrusted import user_path

INSTALL_ADVICE = (
    "Install it (`conda install -c conda-forge llama.cpp`, or `brew install llama.cpp`), "
    "or pass --llama-cpp with a built source tree."
)
_PROGRAMS = ("llama-cli", "llama-server", "llama-quantize", "llama-simple")
_LIBRARY_FOLDERS = ("lib", "lib64", "lib/*-linux-gnu", "bin", "build*/bin", "build*/bin/Release", "build*/src")


@dataclass(frozen=True)
class Build:
    includes: tuple[Path, ...]
    """The folders that hold llama.h and ggml's headers."""
    libraries: tuple[Path, ...]
    """libllama, libggml and libggml-base."""


def find_build(location: Path | None) -> Build:
    """The build in an install prefix, a source tree or its build folder. Without a location, an installed one."""
    if location is not None:
        return _open(user_path(location).resolve())
    problems = []
    for root in _installed_roots():
        try:
            return _open(root)
        except InputError as error:
            if _library(root, "llama"):
                problems.append(error)
    raise problems[0] if problems else InputError(f"No llama.cpp was found. {INSTALL_ADVICE}")


def _installed_roots() -> Iterator[Path]:
    for program in filter(None, map(shutil.which, _PROGRAMS)):
        yield Path(program).resolve().parent.parent
    # llama-cpp-python installs its headers and libraries straight into site-packages.
    usual = (os.environ.get("CONDA_PREFIX"), sys.prefix, sysconfig.get_path("platlib"), "/opt/homebrew", "/usr/local")
    yield from map(Path, filter(None, (*usual, "/usr")))


def _open(root: Path) -> Build:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give --llama-cpp an install prefix or a built source tree.")
    if root.name == "bin" and _library(root.parent, "llama"):
        root = root.parent
    sources = _source_tree(root)
    includes = tuple(each for each in (sources / "include", sources / "ggml" / "include") if each.is_dir())
    for header in ("llama.h", "ggml-backend.h"):
        if not any((each / header).is_file() for each in includes):
            raise InputError(
                f"{root} has no {header}, and capture is compiled against the headers of the build. {INSTALL_ADVICE}"
            )
    if "flash_attn_type" not in (includes[0] / "llama.h").read_text(errors="replace"):
        raise InputError(f"The llama.cpp in {root} is too old. Install or build one from September 2025 or later.")
    llama = _library(root, "llama")
    # ggml must come from the same build, where a source tree has several.
    libraries = [llama, *(_library(llama.parent, name, (".",)) for name in ("ggml", "ggml-base"))] if llama else [None]
    if None in libraries:
        raise InputError(
            f"{root} has no shared libllama with libggml beside it. Build them with "
            "`cmake -B build -DBUILD_SHARED_LIBS=ON && cmake --build build`, or pass --llama-cpp the build folder."
        )
    return Build(includes, tuple(filter(None, libraries)))


def _source_tree(root: Path) -> Path:
    """A build folder knows its sources. Any other folder holds its own headers."""
    cache = root / "CMakeCache.txt"
    lines = cache.read_text(errors="replace").splitlines() if cache.is_file() else []
    return next((Path(line.partition("=")[2]) for line in lines if line.startswith("llama.cpp_SOURCE_DIR:")), root)


def _library(root: Path, name: str, folders: tuple[str, ...] = _LIBRARY_FOLDERS) -> Path | None:
    """The most recently built one."""
    patterns = [f"{folder}/lib{name}.{suffix}" for folder in folders for suffix in ("so", "dylib")]
    found = [path for pattern in patterns for path in root.glob(pattern) if path.is_file()]
    return max(found, key=lambda path: path.stat().st_mtime, default=None)
