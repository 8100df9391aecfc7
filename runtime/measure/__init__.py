"""Timing and checking: the profiler, its peers, the reference and the self-test."""
