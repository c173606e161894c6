"""Choosing which pairs of samples people should label."""
