"""Admits, claims, runs, finishes and recovers turns. It gets a ``Setup``, never a ``Channel``."""
