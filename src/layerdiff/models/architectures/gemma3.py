"""The text model inside a multimodal Gemma 3 checkpoint. In GGUF files, every Gemma 3 has this name."""

from layerdiff.models.architectures import gemma3_text
from layerdiff.models.builder import Builder


def build(builder: Builder) -> None:
    if not builder.from_gguf:
        builder.enter_language_model()
    gemma3_text.build(builder)
