"""What every reader of other people's files shares: one kind of refusal, bounded reads, and paths that stay home."""

import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from layerdiff import limits
from layerdiff.errors import InputError

_LFS_POINTER = b"version https://git-lfs"
_LARGEST_TENSOR = 1 << 48


@contextmanager
def parsing(origin: object, kind: str, advice: str = "Write or copy it again.") -> Iterator[None]:
    """Turns whatever the block raises into a refusal of `origin`, so it must hold nothing but parsing.

    No list of exceptions would do. On damaged bytes NumPy, zipfile and PyTorch raise almost any, and a library in Rust
    panics, which is not even an `Exception`.
    """
    try:
        yield
    except (InputError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except MemoryError:
        raise InputError(f"{origin} does not fit in memory. If it is not that large, it is damaged. {advice}") from None
    except BaseException as error:
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"{error.filename} cannot be read ({error.strerror}). Check the path.") from error
        if _is_lfs_pointer(origin):
            raise InputError(f"{origin} is a Git LFS pointer, not {kind}. Run `git lfs pull` in its folder.") from None
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error) or type(error).__name__
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else cause
        raise InputError(f"{origin} is cut short or damaged, or is not {kind} ({cause:.200}). {advice}") from error


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `Path.expanduser` would fail on a name such as `~draft.npz`."""
    if not os.fspath(path):  # which pathlib takes for the working folder
        raise InputError("A path is empty. Check that the variable that should hold it is set.")
    return Path(os.path.expanduser(path))


def read_whole(path: Path, limit: limits.Limit = limits.HEADER_BYTES) -> bytes:
    """A pipe or a device would never end."""
    if not path.is_file():
        raise InputError(f"{path} {'is not a plain file' if path.exists() else 'is missing'}. Check the path.")
    limit.check(path.stat().st_size, path)
    return path.read_bytes()


def split_lines(text: bytes, origin: object) -> list[bytes]:
    limits.LINES.check(text.count(b"\n"), origin)
    return text.split(b"\n")


def parse_json(text: bytes, origin: object) -> Any:
    """JSON that is small and shallow enough to be printed, compared and written again."""
    limits.HEADER_VALUES.check(text.count(b","), origin)
    content = json.loads(text)
    if text.count(b"[") + text.count(b"{") > limits.NESTING.most:
        level, depth = [content], 0
        while level := [each for each in level if isinstance(each, list | dict)]:
            level = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]
            depth += 1
        limits.NESTING.check(depth, origin)
    return content


def whole_numbers(values: Any) -> tuple[int, ...]:
    """A list from JSON. `int` would take 2.5 for 2, and the text "12" for the list 1, 2."""
    if not isinstance(values, list) or not all(isinstance(each, int | float) and each % 1 == 0 for each in values):
        raise ValueError(f"{values!r:.60} stands where whole numbers belong")
    return tuple(map(int, values))


def check_shape(shape: Sequence[int], name: str, origin: object) -> None:
    """A tensor with no values fits any file, however absurd its other sizes."""
    limits.AXES.check(len(shape), origin)
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > (_LARGEST_TENSOR if all(shape) else 1 << 31):
        raise ValueError(f"{name!r} has the shape {list(shape)}")


def check_expansion(path: Path, sizes: Iterable[tuple[int, int]]) -> None:
    """Refuses a bomb, given the bytes of each tensor as stored and as read."""
    total = 0
    for packed, unpacked in sizes:
        total += unpacked
        if unpacked > limits.USUAL_EXPANSION * packed:
            limits.EXPANDED_TENSOR.check(unpacked, path)
    limits.EXPANDED_FILE.check(total - limits.USUAL_EXPANSION * path.stat().st_size, path)


def open_zip(path: Path) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(path)
    members = archive.infolist()
    # zipfile holds only these two methods to the size that a member declares.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError("its compression is not deflate")
    check_disjoint([member.compress_size for member in members], path.stat().st_size)
    check_expansion(path, [(member.compress_size, member.file_size) for member in members])
    return archive


def check_disjoint(sizes: Iterable[int], file_size: int) -> None:
    """Tensors that share their bytes would let a small file ask for any amount of work."""
    if sum(sizes) > file_size:
        raise ValueError("its tensors overlap, or take more bytes than it has")


def companion(lead: Path, name: str) -> Path:
    """The file of raw values that belongs to `lead`. A link could put any of the user's files into a report."""
    path = lead.parent / name
    # A cache such as Hugging Face's links both files into another folder.
    if path.is_symlink() and path.is_file():
        homes = path.parent.resolve(), lead.resolve().parent
        if path.resolve().parent not in homes:
            raise InputError(f"{path} is a link that leaves its folder. Put the file itself there.")
    return path


def _is_lfs_pointer(origin: object) -> bool:
    return (
        isinstance(origin, Path)
        and origin.is_file()
        and origin.stat().st_size < 1024
        and origin.read_bytes().startswith(_LFS_POINTER)
    )
