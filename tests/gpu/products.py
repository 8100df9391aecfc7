"""Random products in every layout and pair of dtypes, and ways to run them that are not the default."""

from triton_einsum.triton_kernels.base import product as generic_product
from triton_einsum.triton_kernels.base.product import layout_of, stored_dtype
from triton_einsum.triton_kernels.base.sum import ACROSS, ALONG
from triton_einsum.triton_kernels.builder import LaunchBuilder
from triton_einsum.triton_kernels.choice import Choice, Tile
from triton_einsum.triton_kernels.int8 import family as int8_family
from triton_einsum.triton_kernels.product import product_of

PAIRS = [
    ("float32", "float32"),
    ("float64", "float64"),
    ("float16", "float16"),
    ("bfloat16", "int8"),
    ("complex64", "complex64"),
    ("complex128", "complex128"),
    ("complex64", "float32"),
    ("float64", "complex128"),
    ("int16", "float32"),
]


def random_product(rng, longest):
    """Modes in any order: up to two of batch, and one to three of each other kind."""
    extent = {}
    for group, most in (("ab", 4), ("ijk", longest), ("mno", longest), ("xyz", longest)):
        room = most
        for label in group[: rng.randint(group != "ab", len(group))]:
            extent[label] = rng.choice([n for n in (2, 3, 4, 6, 8, 9, 12, 16, 20, 33) if n <= max(room, 2)])
            room //= extent[label]
    terms = [
        "".join(rng.sample(x := [c for c in group if c in extent], len(x)))
        for group in ("abijkxyz", "abmnoxyz", "abijkmno")
    ]
    return f"{terms[0]},{terms[1]}->{terms[2]}", [[extent[c] for c in term] for term in terms[:2]]


def random_matmul(rng):
    swap, rows, columns, transposes_output = (rng.random() < 0.4 for _ in range(4))
    splits = 1 if transposes_output else rng.choice([1, 1, 3])
    tile = Tile(rng.choice([64, 128]), rng.choice([32, 128]), rng.choice([32, 64]), 4)
    return Choice("matmul", tile, splits, "", swap, (rows, columns), transposes_output, rng.choice([1, 1, 2]))


def for_products(choice, step, default):
    """With `choice` bound, a device's `pick`. A matmul with no method gets the usual one for its dtype."""
    if len(step.operands) < 2:
        return default
    if choice.kernel in ("matmul", "tma") and not choice.method:
        choice = choice._replace(method="split3" if step.compute == "float32" else "native")
    return choice._replace(chunks=choice.chunks if step.groups.batch else 1)


def as_base(gpu, kernel, fields, step, default):
    """With all before `step` bound, a device's `pick` of a base kernel.

    `fields` are the choice's, but for `large`, which asks for the larger tile, and `precision`.
    """
    if len(step.operands) < 2:
        return default
    fields = dict(fields)
    large, precision = fields.pop("large", False), fields.pop("precision")
    if kernel == "multiply_sum":
        return Choice(kernel, ALONG if large else ACROSS, generic=True, **fields)
    method, product, builder = (
        generic_product.method_for(step.compute, precision, gpu),
        product_of(step),
        LaunchBuilder(step),
    )
    tile = generic_product.tiles_for(step.compute, method, gpu)[0 if large else -1].tile
    tile = generic_product.planes_tile(gpu) if kernel == "planes" else tile
    pack = tuple(x.in_place(builder) is None for x in layout_of(builder, product, method).packings)
    choice = Choice(kernel, tile, method=method, pack=pack, generic=True, **fields)
    needs_relay = bool(product.factors) or stored_dtype(product, choice) != product.output.dtype
    return choice._replace(transposes_output=choice.splits == 1 and (choice.transposes_output or needs_relay))


def on_int8(gpu, fields, step, default):
    """With all before `step` bound, a device's `pick` of the `int8` kernels, whatever the sizes."""
    if len(step.operands) < 2:
        return default
    held = 16 * (step.compute == "float64")
    choice = Choice(
        "int8", int8_family.tiles_for(gpu)[-1], method="moduli" if held else "digits", held_moduli=held
    )
    return choice._replace(**fields)
