"""Compiles the bridge for a llama.cpp build, once."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from layerdiff.capturing.llama_cpp.builds import Build
from layerdiff.errors import InputError
from layerdiff.progress import Progress

_SOURCE = Path(__file__).with_name("bridge.c")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerdiff"


def bridge_for(build: Build, progress: Progress) -> Path:
    """The program. It links the build's libraries when it runs, so only changed headers need a new one."""
    cache = cache_folder()
    program = cache / f"llama-cpp-bridge-{_fingerprint(build)}"
    if not program.is_file():
        progress("Compiling the bridge to llama.cpp", 0)
        try:
            cache.mkdir(parents=True, exist_ok=True)
            # Renamed into place, so that another check never runs half a file.
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                _compile(build, Path(folder) / "bridge")
                (Path(folder) / "bridge").replace(program)
        except OSError as error:
            raise InputError(
                f"The bridge to llama.cpp cannot be built in {cache} ({error.strerror}). "
                "Set XDG_CACHE_HOME to a folder that you can write to."
            ) from None
    return program


def _fingerprint(build: Build) -> str:
    # A resolved name holds the version that the program will ask the loader for.
    digest = hashlib.sha256(repr([library.resolve() for library in build.libraries]).encode())
    headers = [path for folder in build.includes for stem in ("llama", "gg") for path in folder.glob(f"{stem}*.h")]
    for path in (_SOURCE, *sorted(headers)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    raise InputError(
        f"Capture from llama.cpp needs a C compiler, and {f'CC={chosen[0]} was not' if chosen else 'none was'} found. "
        "Install gcc or clang (`apt install gcc`, `xcode-select --install`), or set CC to one."
    )


def _compile(build: Build, program: Path) -> None:
    command = [*_compiler(), "-std=c11", "-O2", str(_SOURCE), "-o", str(program)]
    command += [f"-I{folder}" for folder in build.includes]
    command += [*map(str, build.libraries), "-Xlinker", "-rpath", "-Xlinker", str(build.libraries[0].parent)]
    if sys.platform == "linux":
        # The libraries may need a newer C++ runtime than the compiler's, which they bring along.
        command.append("-Wl,--allow-shlib-undefined")
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        lines = result.stderr.splitlines() or ["no message"]
        reason = next((line for line in lines if "error" in line or "undefined" in line), lines[-1])
        raise InputError(
            f"The bridge does not compile against the llama.cpp in {build.libraries[0].parent} ({reason.strip()}). "
            "Check that its headers and libraries come from one build, and that the C library's headers are installed."
        )
