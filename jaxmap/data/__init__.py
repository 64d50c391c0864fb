"""Frames, dicts, groups and windows, as arrays."""
