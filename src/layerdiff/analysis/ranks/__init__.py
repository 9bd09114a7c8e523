"""Dumps of tensor-parallel engines, one for each rank. See docs/batches.md."""
