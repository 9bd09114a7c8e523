"""Checks beside the replay: of the capture itself, and of records that are not a node's values."""
