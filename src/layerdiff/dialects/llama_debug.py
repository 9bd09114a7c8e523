"""The logits that `llama-debug` saves. It does not say how llama.cpp ran, so its defaults on any device are allowed."""

from layerdiff.dialects.llama_cpp.rounding import precision_of
from layerdiff.dialects.translation import Translation, require_width
from layerdiff.models.model import Model
from layerdiff.trace.trace import Trace


def translate(trace: Trace, model: Model) -> Translation:
    for record in trace.records:
        if record.name == "logits":
            require_width(model, "logits", record.size)
    precision = precision_of({"FLASH_ATTN_EXT", "GELU"}, ("f16", "f16"), rotation=0, on_device=True)
    return Translation([(record.name, record) for record in trace.records], precision)
