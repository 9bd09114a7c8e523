"""Checks a running server through its HTTP API alone."""
