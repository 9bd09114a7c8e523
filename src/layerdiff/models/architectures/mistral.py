"""Mistral."""

from layerdiff.models.architectures.llama import build

__all__ = ["build"]
