"""The built-in faults, a module for each kind or family of kinds."""
