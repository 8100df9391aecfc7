"""What a result should be, for `--check` and the profiler.

A fault in the planner must not reach both sides of a comparison. So these modules read the equation, order
the work and cut it up by themselves, and leave the arithmetic to `numpy.einsum`. Only `rerun` uses a plan.
"""
