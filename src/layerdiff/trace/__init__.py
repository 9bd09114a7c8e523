"""The trace format, its writer and the readers of other formats."""
