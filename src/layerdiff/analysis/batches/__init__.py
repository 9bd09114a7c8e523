"""Traces that hold several sequences. See docs/batches.md."""
