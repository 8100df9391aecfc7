"""Copies with their axes permuted, and casts."""
