"""The files of `llama-debug --save-logits`."""

from pathlib import Path

import numpy as np

from layerdiff import limits
from layerdiff.errors import InputError
from layerdiff.trace.file_values import FileValues
from layerdiff.trace.trace import Record, Trace
from layerdiff.untrusted import companion

TOKENS = "-tokens.bin"


def read_llama_debug(tokens: Path) -> Trace:
    logits = companion(tokens, tokens.name.removesuffix(TOKENS) + ".bin")
    for path in (tokens, logits):
        if not path.is_file() or not path.stat().st_size or path.stat().st_size % 4:
            raise InputError(f"{path} is missing or cut short. Run llama-debug --save-logits again.")
    limits.TOKENS.check(tokens.stat().st_size // 4, tokens)
    values = FileValues(logits, 0, "float32", (1, logits.stat().st_size // 4))
    calls = [np.fromfile(tokens, "<i4").tolist()]
    return Trace(str(logits), [Record("logits", "float32", values.shape, values, 0)], calls, {"engine": "llama_debug"})
