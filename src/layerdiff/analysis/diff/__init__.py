"""Compares traces with each other, with no model."""
