"""Triton source. Arguments are the tuples of `launch.py`; a plain number in one is a constant."""
