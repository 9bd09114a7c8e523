"""Lazy access to the tensors of safetensors and GGUF files."""
