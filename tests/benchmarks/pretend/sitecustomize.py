"""With this folder on PYTHONPATH, torch seems to have the simulator's GPU, in each process that imports it.

It adds to tests/gpusim/pretend_torch.py what the benchmarks use. torch's own work stays on the host.
So do tensors for plain "cuda", as the call benchmark makes: `einsum` would take them for the host's anyway.
"""

import sys
from importlib.machinery import PathFinder


def _pretend():
    import torch

    from tests.gpusim.pretend_torch import pretend_that_torch_has_the_gpu

    def to_gpu(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda").copy_(tensor)

    def on_either(make):
        def made(*arguments, device="cpu", **options):
            tensor = make(*arguments, **options)
            return to_gpu(tensor) if device == "cuda:0" else tensor

        return made

    pretend_that_torch_has_the_gpu()
    torch.Tensor.cuda = to_gpu
    torch.cuda.empty_cache = lambda: None
    torch.manual_seed = torch.default_generator.manual_seed
    for name in ("randn", "full", "ones", "zeros"):
        setattr(torch, name, on_either(getattr(torch, name)))


class _AfterTorch(PathFinder):
    """Most processes never import torch, and importing it here would cost each of them seconds."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "torch":
            return None
        spec = super().find_spec(name, path, target)
        execute = spec.loader.exec_module

        def execute_and_pretend(module):
            execute(module)
            _pretend()

        spec.loader.exec_module = execute_and_pretend
        return spec


sys.meta_path.insert(0, _AfterTorch)
