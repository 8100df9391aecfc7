"""Functions from a graph to a graph: derivatives, batching, exponent stripping, and decomposition."""
