"""The built-in engine: it lowers the graphs that replay uses to fused steps, and runs them on a backend."""
