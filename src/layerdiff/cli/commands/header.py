"""`layerdiff header`"""

import click


@click.command()
def command() -> None:
    """Print layerdiff.h, which records tensors from C, C++ and CUDA."""
    from layerdiff.api.header import header

    print(header(), end="", flush=True)
