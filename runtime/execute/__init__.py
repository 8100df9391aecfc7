"""Runs a plan: its stages, the loop over slices, and checkpoints."""
