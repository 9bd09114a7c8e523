"""A second inference engine, with models to run and faults to plant. Nothing here may import layerdiff.

A reference that shares code with the engine it judges agrees with itself, so these tests would prove nothing.
"""
