"""Finds the faults that reproduce an engine's wrong numbers."""
