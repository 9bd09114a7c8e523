"""The catalogue of faults. Each is an edit to nodes; see docs/faults.md for how to add one."""
