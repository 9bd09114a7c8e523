"""Regions, noise and causes."""
