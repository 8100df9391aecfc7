"""Equation and shapes to a plan. Imports the standard library alone."""
