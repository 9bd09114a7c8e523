"""Output that appears whole or not at all, whatever stops the writer."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layerdiff.errors import InputError


def may_create(path: Path) -> bool:
    folder = next((parent for parent in path.absolute().parents if parent.exists()), None)
    return folder is not None and folder.is_dir() and os.access(folder, os.W_OK)


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """A path to write a file at, or a folder. It takes the place of `target` if the block ends well.

    Where `target` is a folder already, only its files of the same names are replaced.
    """
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        home = target if target.is_dir() else target.parent  # a rename cannot leave its file system
        with tempfile.TemporaryDirectory(dir=home, prefix=".layerdiff-") as scratch:
            draft = Path(scratch) / "draft"
            yield draft
            if home != target:
                draft.replace(target)
                return
            files = list(draft.iterdir())
            # First the old ones go, so that old and new never lie side by side.
            for file in files:
                (target / file.name).unlink(missing_ok=True)
            for file in files:
                file.replace(target / file.name)
    except OSError as error:
        raise InputError(
            f"{target} could not be written ({error.strerror or error}), and what was there is unchanged. "
            "Check the free space and the permissions."
        ) from error
