"""Readers of the dumps that other tools write. They keep the tool's names; `dialects` maps those onto nodes."""
