"""Damages good inputs at random, and watches what layerdiff makes of them."""
