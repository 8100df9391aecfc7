"""Builds a stage's steps from a contraction tree: unary sums, pairs, an accumulator and the epilogue."""

from collections.abc import Sequence

from ..dtypes import accumulator, is_complex, is_integral
from ..ir.expr import ScalarExpr, Semiring, infinity_of, product_expr
from ..ir.graph import NO_EPILOGUE, Epilogue
from ..ir.network import Network, labels_of
from ..ir.ops import Contract, LargestExponent, Mantissa, MapReduce
from ..ir.region import Region
from ..memory.stage import Stage
from ..search.tree import Tree
from .fuse import fuse
from .step import Draft, StageStep, StageSteps, StageTensor, fused, lay_out

# Neither is measured.
_LEAST_CHAINED_ELEMENTS = 1 << 23  # a smaller product stays in a GPU's cache, so little is saved
_CHAIN_MARGIN = 1.2  # a near tie goes to the plain products, whose tiles are chosen from measurements


def build_steps(
    network: Network,
    tree: Tree,
    epilogue: Epilogue,
    accumulator_dtype: str | None = None,
    read: Sequence[int] = (),
) -> StageSteps:
    """Return a network's steps. With `accumulator_dtype`, slices of summed labels add up in that type.

    `read` has the operands that an op of one step reads, if those are not all of them.
    """
    draft = Draft(network, epilogue, tree.problem.target)
    if network.is_scaled:
        return _scaled_steps(draft, tree, accumulator_dtype)
    result = StageTensor(network.output, network.result.dtype)
    if isinstance(network, Region):
        body = _steps_of_members(draft, network, is_accumulated=bool(accumulator_dtype))
        root, needs_epilogue, accumulator_axes = body[-1].output, False, labels_of(network.output)
    else:
        root = _contract(draft, tree, read)
        needs_epilogue = _needs_epilogue(draft, root)
        # Checkpoints store an accumulator with its axes in this order, so it must never change.
        accumulator_axes = tuple(label for label in labels_of(network.output) if label in draft.labels[root])
        wide = StageTensor(accumulator_axes, accumulator(draft.nodes[root].dtype))
        lay_out(draft, root, wide if needs_epilogue or accumulator_dtype else result)
        own = (network.action, network.looked_up) if not network.is_empty else ("", ())
        body = [
            StageStep(tuple(x), node, None, _expr(draft, node), *own) for node, x in draft.operands_of.items()
        ]
        body = _with_chains(draft, body)

    prologue, accumulated = [], root
    if accumulator_dtype:
        accumulated = draft.add_node(StageTensor(accumulator_axes, accumulator_dtype))
        prologue.append(StageStep((), accumulated, expr=_reducing(network, 0, accumulator_dtype)))
        body.append(
            StageStep((root,), accumulated, addend=accumulated, expr=_reducing(network, 1, accumulator_dtype))
        )

    if needs_epilogue or draft.nodes[accumulated].dtype != result.dtype:
        epilogue_steps = _epilogue_steps(draft, accumulated, result)
        last = epilogue_steps[-1].output
    else:
        draft.replace_node(accumulated, result)
        epilogue_steps, last = [], accumulated
    inputs, nodes = tuple(draft.inputs), tuple(draft.nodes)
    counters = () if network.is_empty else tuple(draft.counters)
    return StageSteps(
        inputs, nodes, tuple(prologue), tuple(body), tuple(epilogue_steps), accumulated, last, counters
    )


def _steps_of_members(draft: Draft, region: Region, is_accumulated: bool) -> list[StageStep]:
    """Return the steps of each member in turn, or the one step that they are fused into."""
    made, counters = list(range(len(region.operands))), dict(zip(region.counters, draft.counters))
    body: list[StageStep] = []
    for member in region.members:
        op = region.op_of(member)
        if is_accumulated and member is region.members[-1]:
            op = _unrounded(op)
        tree = Tree.of(op, member.pairs, draft.target)
        own = build_steps(op, tree, NO_EPILOGUE)
        nodes = {i: made[x] for i, x in enumerate(member.reads)}
        nodes |= {node: counters[label] for node, label in zip(own.counters, op.counters)}
        body += [_moved(x, op, own, nodes, draft) for x in (*own.body, *own.epilogue)]
        made.append(nodes[own.result])
    return [fused(body, draft.counters)] if region.is_one_step else body


def _unrounded(op: Network) -> Network:
    """Return an op that leaves its result in the dtype that it accumulates in."""
    if isinstance(op, Region):
        *inner, last = op.members
        op = op.replace(members=(*inner, last._replace(op=_unrounded(last.op))))
    return op.replace(wide=True, out_dtype="")


def _moved(step: StageStep, op: Network, own: StageSteps, nodes: dict[int, int], draft: Draft) -> StageStep:
    """Return a member's step on the region's nodes. `nodes` maps the member's to those, and grows."""
    parts = tuple([_moved(x, op, own, nodes, draft) for x in step.parts])
    if step.output not in nodes:
        nodes[step.output] = draft.add_node(own.nodes[step.output])
    return step._replace(
        operands=tuple([nodes[x] for x in step.operands]),
        output=nodes[step.output],
        parts=parts,
        member=step.member or op,
        seen=step.seen or tuple([own.nodes[x] for x in step.operands]),
    )


def _with_chains(draft: Draft, body: list[StageStep]) -> list[StageStep]:
    """Fuse each large product with the product that reads it, where one kernel is faster than the two."""
    network, makers = draft.network, {x.output: x for x in body}
    if not network.is_ordinary or is_complex(network.dtype) or is_integral(network.dtype):
        return body
    sizes = {x: draft.size(draft.labels[x]) for x in makers}
    for reader in body if max(sizes.values()) >= _LEAST_CHAINED_ELEMENTS else ():
        maker = makers.get(reader.operands[0]) if len(reader.operands) > 1 else None
        if (
            not maker
            or maker.parts
            or len(maker.operands) < 2
            or sizes[maker.output] < _LEAST_CHAINED_ELEMENTS
        ):
            continue
        from ..fusion.costs import step_seconds  # imported late, since most jobs have no such product

        both = fused([maker, reader])
        stage = Stage(network, StageSteps(tuple(draft.inputs), tuple(draft.nodes), (), (), (), 0, 0))
        together, *apart = (
            step_seconds(stage.contraction(x, network.extents, {})) for x in (both, maker, reader)
        )
        if _CHAIN_MARGIN * together < sum(apart) and not any(
            is_complex(draft.nodes[x].dtype) for x in both.operands
        ):
            del makers[maker.output]
            makers[reader.output] = both
    return list(makers.values())


def _scaled_steps(draft: Draft, tree: Tree, accumulator_dtype: str | None) -> StageSteps:
    from . import scaled  # imported late, since most jobs have no scaled steps

    if isinstance(draft.network, LargestExponent):
        return scaled.exponent_steps(draft.network)
    if isinstance(draft.network, Mantissa):
        return scaled.mantissa_steps(draft.network)
    return scaled.contract_steps(draft, _contract(draft, tree), accumulator_dtype)


def _contract(draft: Draft, tree: Tree, read: Sequence[int] = ()) -> int:
    """Add a step for each pair of the tree, fusing on the way. Return the draft's node for the root."""
    if draft.network.is_empty:
        return draft.add_step([], labels_of(draft.network.output))
    if not (network := draft.network).has_path:
        operands = [*(read or range(len(network.operands))), *draft.counters]
        labels = {label for node in operands for label in draft.labels[node]}
        kept = tuple(label for label in labels_of(network.output) if label in labels)
        return draft.add_step(
            operands, kept, network.expr.dtype if isinstance(network, MapReduce) else network.dtype
        )
    if tree.is_leaf(tree.root):
        node = _prepare_operand(draft, tree, tree.root)
        # Even where nothing is summed, a step must write the result.
        return node if node in draft.operands_of else draft.add_step([node], draft.labels[node])

    made: dict[int, int] = {}  # the draft's node for each of the tree's inner nodes
    for parent, children in zip(tree.internal_nodes, tree.pairs):
        a, b = [_prepare_operand(draft, tree, x) if tree.is_leaf(x) else made[x] for x in children]
        if draft.size(draft.labels[a]) < draft.size(draft.labels[b]):
            a, b = b, a  # fusing and layout count on the larger being first
        made[parent] = draft.add_step([a, b], tree.carried(parent, draft.labels[a] + draft.labels[b]))
        if draft.network.is_ordinary:
            fuse(draft, made[parent])
    return made[tree.root]


def _expr(draft: Draft, node: int) -> ScalarExpr | None:
    """Return the scalar expression of the step that makes a node, or None for a sum of products or a copy."""
    network, operands = draft.network, draft.operands_of[node]
    if network.is_ordinary or network.action:
        return None
    if isinstance(network, MapReduce):
        return network.expr if operands else _reducing(network, 0, network.expr.dtype)
    assert isinstance(network, Contract)
    is_copy = len(operands) == 1 and set(draft.labels[operands[0]]) == set(draft.labels[node])
    dtypes = tuple(draft.nodes[x].dtype for x in operands)
    if is_copy and (dtypes[0] == network.dtype or infinity_of(network.semiring, dtypes[0]) is None):
        return None
    return product_expr(network.semiring, dtypes, network.dtype)


def _reducing(network: Network, operands: int, dtype: str) -> ScalarExpr | None:
    """Return the network's reduction of one operand, or of none, which gives the reduction's identity."""
    if network.reduction == "sum":
        return None
    return product_expr(Semiring(network.reduction, "add"), (dtype,) * operands, dtype)


def _prepare_operand(draft: Draft, tree: Tree, leaf: int) -> int:
    """Round an operand if it must be, and sum the labels that it alone has. Return the node to read."""
    node, labels = leaf, draft.labels[leaf]
    if leaf in draft.network.rounded:
        node = draft.add_step([node], labels, draft.network.dtype)
    shared = tree.carried(leaf, labels)
    return node if shared == labels else draft.add_step([node], shared)


def _labelled_axes(network: Network) -> int:
    """Count the output's axes that have a label. A repeated label counts each time."""
    return len(network.output) - network.output.count(None)


def _needs_epilogue(draft: Draft, root: int) -> bool:
    """Return whether the result needs more work than the root's step can do as it stores."""
    network = draft.network
    spreads = len(draft.labels[root]) != _labelled_axes(network)  # over a diagonal, or along a new label
    becomes_complex = not network.is_empty and is_complex(draft.nodes[root].dtype) != is_complex(
        network.dtype
    )
    casts_integers = is_integral(network.dtype) and network.result.dtype != network.dtype
    return not draft.epilogue.is_empty or spreads or becomes_complex or casts_integers


def _epilogue_steps(draft: Draft, accumulated: int, result: StageTensor) -> list[StageStep]:
    """Return the steps that scale the accumulator, add to it, cast it and broadcast it over the output."""
    network, steps = draft.network, []
    output_labels = labels_of(result.axes)

    added: int | None = None  # the sum of the weighted addends so far
    added_labels: set[int] = set()
    for addend, weight in draft.addends:
        added_labels.update(draft.labels[addend])
        axes = tuple(label for label in output_labels if label in added_labels)
        node = draft.add_node(StageTensor(axes, accumulator(network.dtype)))
        steps.append(StageStep((addend, weight), node, addend=added))
        added = node

    last = draft.add_node(result)
    if network.writes_diagonal:  # only a diagonal is written, so zero the rest
        steps.append(StageStep((), last))
    expr = None
    if (
        isinstance(network, Contract)
        and network.out_dtype
        and infinity_of(network.semiring, network.dtype) is not None
    ):
        expr = product_expr(network.semiring, (network.dtype,), result.dtype)  # a cast that keeps infinities
    operands = (accumulated,) if draft.scale is None else (accumulated, draft.scale)
    steps.append(StageStep(operands, last, addend=added, expr=expr))
    return steps
