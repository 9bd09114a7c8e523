"""Renders reports. Nothing here judges anything."""
