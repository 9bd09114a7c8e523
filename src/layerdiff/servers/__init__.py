"""Clients for the HTTP APIs of inference servers. They speak and parse; `analysis.probe` judges."""
