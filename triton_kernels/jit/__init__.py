"""What every kernel's source shares, and how a launch is compiled or interpreted.

A kernel's arguments are the tuples of `launch.py`; a plain number in one is a constant.
"""
