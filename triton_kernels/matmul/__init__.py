"""Products of matrices: on tensor cores, or in lanes where the batch is the fastest in memory."""
