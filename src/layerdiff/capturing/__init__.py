"""Recording from real engines."""
