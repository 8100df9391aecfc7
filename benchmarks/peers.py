"""Whether each library that we are timed beside can be used here."""

from collections.abc import Callable
from importlib import import_module

from .common import Row, first_line


def _torch() -> str:
    torch = import_module("torch")
    if not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} sees no GPU; install a CUDA build of torch")
    torch.ones(8, device="cuda").sum().item()  # a build may have no kernels for this GPU
    return str(torch.__version__)


def _opt_einsum() -> str:
    return str(import_module("opt_einsum").__version__)


def _cutensor() -> str:
    _torch()  # whose tensors it works on
    return str(import_module(f"{__package__}.cutensor").version())


def _cupy() -> str:
    cupy = import_module("cupy")
    cupy.ones(8).sum().item()
    return str(cupy.__version__)


TORCH, OPT_EINSUM, CUTENSOR, CUPY = "torch CUDA", "opt_einsum", "cuTENSOR", "CuPy"
PEERS: dict[str, Callable[[], str]] = {
    TORCH: _torch,
    OPT_EINSUM: _opt_einsum,
    CUTENSOR: _cutensor,
    CUPY: _cupy,
}


def load(name: str) -> Row:
    """The peer's `version`, or why it is `missing`."""
    try:
        return {"version": PEERS[name]()}
    except Exception as error:  # each library has errors of its own
        return {"missing": first_line(error)}


def missing(*names: str) -> dict[str, str]:
    """Those of the peers that do not load, each with its reason."""
    return {name: found["missing"] for name in names if "missing" in (found := load(name))}
