"""Follows faults from one report to the next. It reads reports only, never a trace or a model."""
