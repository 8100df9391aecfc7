"""The kernels, and the choice of kernel and tile for a step. Only `kernels/` imports Triton."""
