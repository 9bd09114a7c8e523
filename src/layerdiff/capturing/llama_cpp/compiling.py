"""Compiles the bridge for a llama.cpp build, once."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from platformdirs import user_cache_path

from layerdiff.capturing.llama_cpp.builds import Build
from layerdiff.drafts import drafted, may_create
from layerdiff.errors import InputError
from layerdiff.progress import Progress

_SOURCE = Path(__file__).with_name("bridge.c")


def bridge_for(build: Build, progress: Progress) -> Path:
    """The program. It links the build's libraries when it runs, so only changed headers need a new one."""
    cache = user_cache_path("layerdiff")
    program = cache / f"llama-cpp-bridge-{_fingerprint(build)}"
    if not program.is_file():
        progress("Compiling the bridge to llama.cpp", 0)
        if not may_create(program):
            raise InputError(f"The bridge cannot be built in {cache}. Set XDG_CACHE_HOME to another folder.")
        with drafted(program) as draft:  # so that another check never runs half a file
            _compile(build, draft)
    return program


def _fingerprint(build: Build) -> str:
    # A resolved name holds the version that the program will ask the loader for.
    digest = hashlib.sha256(repr([library.resolve() for library in build.libraries]).encode())
    headers = [path for folder in build.includes for stem in ("llama", "gg") for path in folder.glob(f"{stem}*.h")]
    for path in (_SOURCE, *sorted(headers)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(command[0]):
        raise InputError(
            f"Capture from llama.cpp needs a C compiler, and {command[0]} was not found. "
            "Install gcc or clang (`apt install gcc`, `xcode-select --install`), or set CC to one."
        )
    return command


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
