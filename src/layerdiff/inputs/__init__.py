"""The tokens that an engine runs: given by the user, or made to expose faults."""
