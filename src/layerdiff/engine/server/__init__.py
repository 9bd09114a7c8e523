"""The built-in engine behind HTTP."""
