"""The C header."""

from importlib.resources import files


def header() -> str:
    """The text of `layerdiff.h`."""
    return files("layerdiff").joinpath("include", "layerdiff.h").read_text(encoding="utf-8")
