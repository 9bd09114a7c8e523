"""Pairs tensors of unknown names with nodes, by value."""
