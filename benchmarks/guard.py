"""The share of real products' tiles that pass the guard of float64 on int8: `python -m benchmarks.guard`.

It needs `pip install pyscf`. It times nothing, so it can run under `tests/gpusim/run`.
"""

from collections.abc import Iterator
from importlib import import_module

import click
import numpy as np

from triton_einsum.planner.steps.contraction import Contraction, Strided
from triton_einsum.runtime.arrays.blocks import Array, MemoryArray
from triton_einsum.runtime.devices.kernel_device import KernelDevice
from triton_einsum.runtime.devices.registry import open_device
from triton_einsum.runtime.measure.sample_step import download, upload
from triton_einsum.runtime.report.tables import table
from triton_einsum.triton_kernels.choice import Choice
from triton_einsum.triton_kernels.int8.constants import CORRECTED, NATIVE, PASSED
from triton_einsum.triton_kernels.int8.family import tiles_for
from triton_einsum.triton_kernels.int8.launches import Flags
from triton_einsum.triton_kernels.lowering import launches_for

_MOST_ROWS = 768  # of each operand, so that the simulator takes seconds
_WATER = "O 0 0 0.117; H 0 0.757 -0.469; H 0 -0.757 -0.469"
_DIMER = (
    "O -1.551 -0.114 0.02; H -1.934 0.762 0.1; H -0.599 0.04 -0.03; "
    "O 1.35 0.111 0.01; H 1.68 -0.373 -0.758; H 1.7 -0.39 0.74"
)
_QUBITS, _LAYERS = 9, (2, 6, 16)

Product = tuple[str, Array, Array]  # its name, and both operands as rows of terms


def cell_flags(device: KernelDevice, a: Array, b: Array) -> Array:
    """Return the flag that the guard gives each tile of `a @ b.T`."""
    (m, k), n, dtype = a.shape, len(b), a.dtype.name
    operands = Strided(dtype, (1, 0, k)), Strided(dtype, (1, k, 0))
    step = Contraction((k, n, m), operands, Strided(dtype, (0, 1, n)), "float64")
    choice = Choice("int8", tiles_for(device.gpu)[-1], method="moduli", held_moduli=4)
    launches, scratch = launches_for(step, choice, device.gpu)
    buffers = [upload(device, MemoryArray(np.ascontiguousarray(x))) for x in (a, b)]
    buffers += map(device.allocate, (step.bytes_of(step.output), *scratch))
    last = max(i for i, x in enumerate(launches) if x.name == "int8_judge")
    for launch in launches[: last + 1]:
        device.launcher(launch)([x.address for x in buffers])
    (flags,) = (x for x in launches[last].arguments if isinstance(x, Flags))
    first = flags.pointer.offset // np.int32().itemsize
    words = first + flags.down.value * flags.across.value
    return download(device, buffers[flags.pointer.slot], [words], "int32")[first:]


def _chemistry(name: str, atoms: str, basis: str) -> Iterator[Product]:
    """Products of a molecule's integrals and CCSD amplitudes."""
    gto, scf, cc, ao2mo, df = (import_module(f"pyscf.{x}") for x in ("gto", "scf", "cc", "ao2mo", "df"))
    molecule = gto.M(atom=atoms, basis=basis, verbose=0)
    field = scf.RHF(molecule).run()
    solved, n, o = cc.CCSD(field).run(), molecule.nao, molecule.nelectron // 2
    ao, v = molecule.intor("int2e"), n - o
    mo = ao2mo.restore(1, ao2mo.kernel(molecule, field.mo_coeff), n)
    fitted = df.incore.cholesky_eri(molecule, aosym="s1").T
    spin = cc.addons.convert_to_gccsd(solved)

    def by_pairs(array: Array, rows: int) -> Array:
        return np.asarray(array).transpose(0, 2, 1, 3).reshape(rows, -1)

    yield f"{name}: AO integrals, by themselves", ao.reshape(n * n, -1), ao.reshape(n * n, -1)
    yield f"{name}: AO integrals, by orbitals", ao.reshape(-1, n), field.mo_coeff.T
    yield f"{name}: density fitting", fitted, fitted
    yield f"{name}: ladder", by_pairs(mo[o:, o:, o:, o:], v * v), solved.t2.reshape(o * o, -1)
    yield f"{name}: ring", mo[:o, o:, :o, o:].reshape(o * v, -1), by_pairs(solved.t2, o * v)
    yield (
        f"{name}: ring of spin orbitals",
        by_pairs(spin.ao2mo().oovv, 4 * o * v),
        by_pairs(spin.t2, 4 * o * v),
    )


def _circuit(rng: np.random.Generator, layers: int) -> Array:
    """The matrix of a random circuit with Sycamore's gates, on a line of qubits."""
    x, y = np.array([[0, 1], [1, 0]]), np.array([[0, -1j], [1j, 0]])
    roots = [np.cos(np.pi / 4) * np.eye(2) - 1j * np.sin(np.pi / 4) * p for p in (x, y, (x + y) / np.sqrt(2))]
    c, s = np.cos(np.pi / 2), -1j * np.sin(np.pi / 2)
    fsim = np.array([[1, 0, 0, 0], [0, c, s, 0], [0, s, c, 0], [0, 0, 0, np.exp(-1j * np.pi / 6)]])
    matrix = np.eye(2**_QUBITS, dtype=complex)
    for layer in range(layers):
        gates = [(qubit, roots[rng.integers(3)]) for qubit in range(_QUBITS)]
        for qubit, gate in (*gates, *((qubit, fsim) for qubit in range(layer % 2, _QUBITS - 1, 2))):
            matrix = (gate @ matrix.reshape(2**qubit, len(gate), -1)).reshape(matrix.shape)
    return matrix


def _products() -> Iterator[Product]:
    yield from _chemistry("Water", _WATER, "cc-pvtz")
    yield from _chemistry("Water dimer", _DIMER, "cc-pvdz")
    rng = np.random.default_rng(0)
    for layers in _LAYERS:
        yield f"Two circuits of {layers} layers", _circuit(rng, layers), _circuit(rng, layers).T


@click.command(help=__doc__)
def main() -> None:
    device = open_device("cuda").device
    assert isinstance(device, KernelDevice)
    lines = []
    for name, *operands in _products():
        a, b = (x[:: -(-len(x) // _MOST_ROWS)] for x in operands)
        flags = cell_flags(device, a, b)
        shares = np.mean(a == 0), *(np.mean(flags == x) for x in (PASSED, CORRECTED, NATIVE))
        lines.append([name, str(flags.size), *(f"{x:.0%}" for x in shares)])
    click.echo(
        "\n".join(table(["product", "tiles", "zeros", "passed", "corrected", "native"], lines, left=1))
    )


if __name__ == "__main__":
    main()
