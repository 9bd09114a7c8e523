"""The parts of a node's name. Reading reports needs these, and no NumPy."""


def layer_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("layers.") else None


def role_of(name: str) -> str:
    """A node's name without its layer."""
    return name.split(".", 2)[2] if name.startswith("layers.") else name
