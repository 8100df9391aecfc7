"""The launcher that needs neither torch nor Triton: cached cubins through the CUDA driver."""
