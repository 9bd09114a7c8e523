"""Nodes, reference operations and their evaluation."""
