"""Number formats, and how an engine rounds."""
