"""Scatters that give the same bits on every run: a stable sort by position, and then sums of equal runs."""
