"""Reductions along a row, and the expression that reads them, in one launch."""
