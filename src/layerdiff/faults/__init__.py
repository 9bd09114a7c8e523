"""The catalogue of faults. Each is an edit to nodes; docs/faults.md shows how to add one."""

from layerdiff.faults.definition import Family, Site, Variant, fault
from layerdiff.faults.edits import after, around, before, change, rewire, view

__all__ = ["Family", "Site", "Variant", "after", "around", "before", "change", "fault", "rewire", "view"]
