"""From a contraction to kernel launches. Only `jit/` and the files named `*kernel.py` import Triton."""
