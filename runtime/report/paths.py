"""Compares a plan's contraction path with the runners-up, for `orders` in `einsum plan --explain --json`."""

from collections.abc import Iterator
from typing import Any

from ...planner.einsum_plan import EinsumPlan
from ...planner.options import Options
from ...planner.search.path import to_path
from ...planner.search.problem import Problem
from ...planner.search.tree import Pairs, Score, Tree

MOST_OPERANDS = 6  # six operands have 945 contraction trees, and seven have 10,395
_RUNNERS_UP = 3  # a matter of taste

Nested = int | frozenset["Nested"]  # a contraction tree: an operand, or an unordered pair of trees


def compare_paths(plan: EinsumPlan, options: Options) -> dict[str, Any] | None:
    """Rank every contraction tree by the search's own cost. Returns None if there is one, or too many."""
    network = plan.network
    count = len(network.operands)
    if not network.has_path or network.is_empty or not 3 <= count <= MOST_OPERANDS:
        return None
    problem = Problem.of(network, options.minimize)
    chosen = Tree(problem, plan.tree.pairs)
    chosen_order = _nested(chosen, chosen.root)
    others = [Tree(problem, _pairs(x, count)) for x in _all_paths(count) if x != chosen_order]
    others.sort(key=lambda tree: (_score(tree), tree.pairs))
    return {
        "minimize": options.minimize,
        "count": len(others) + 1,
        "given": options.path is not None,
        "candidates": [
            {
                "path": [list(x) for x in to_path(tree.pairs)],
                "cost": _score(tree)[0],
                "chosen": tree is chosen,
            }
            for tree in (chosen, *others[:_RUNNERS_UP])
        ],
    }


def _score(tree: Tree) -> Score:
    """Return a tree's score. As in exact search, `size` omits the result, which all trees make."""
    if tree.problem.minimize == "size":
        return Score(max(tree.costs()[:-1]), tree.multiply_adds())
    return tree.score()


def _all_paths(count: int) -> list[Nested]:
    """Return every contraction tree of this many operands."""
    orders: list[Nested] = [0]
    for operand in range(1, count):
        orders = [grown for path in orders for grown in _with_operand(path, operand)]
    return orders


def _with_operand(path: Nested, operand: int) -> Iterator[Nested]:
    """Yield each tree that pairs one more operand with a node of this tree."""
    yield frozenset((path, operand))
    if isinstance(path, frozenset):
        for child in path:
            yield from (path - {child} | {grown} for grown in _with_operand(child, operand))


def _nested(tree: Tree, node: int) -> Nested:
    return node if tree.is_leaf(node) else frozenset(_nested(tree, x) for x in tree.children(node))


def _first_operand(path: Nested) -> int:
    return path if isinstance(path, int) else min(map(_first_operand, path))


def _pairs(path: Nested, count: int) -> Pairs:
    """Return a tree as the pairs of nodes to contract, in order."""
    pairs: Pairs = []

    def node_of(part: Nested) -> int:
        if isinstance(part, int):
            return part
        a, b = map(node_of, sorted(part, key=_first_operand))
        pairs.append((a, b))
        return count + len(pairs) - 1

    node_of(path)
    return pairs
