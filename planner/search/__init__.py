"""Searches for a contraction order. Each sees a `Problem` and returns a `Tree`."""
