"""One graph for each architecture, and the loading of models."""
