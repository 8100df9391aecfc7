"""`python -m benchmarks.hardware`: everything that only a GPU can show, in one resumable run.

The command's own process never touches the GPU. It hands out units, each a test or a benchmark case, to
worker processes, which it can replace when a kernel spoils, crashes or hangs one.
"""
