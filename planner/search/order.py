"""Choose the searches for a network, and how long each runs. Effort is counted in moves, never in seconds."""

from random import Random

from ..cost import tensor_core_rate
from .anneal import anneal
from .exact import exact
from .greedy import eliminate, greedy
from .problem import Pairs, Problem, in_order

EXACT_OPERANDS = 8
EFFORTS = ("auto", "none", "low", "medium", "high")
_ROUNDS = {"none": 0, "low": 1, "medium": 4, "high": 12}
_MOVES_PER_ROUND = 800_000
_SECONDS_PER_ROUND = 0.8


def find_order(problem: Problem, effort: str, seed: int) -> Pairs:
    count = len(problem.leaves)
    if count <= EXACT_OPERANDS:
        return exact(problem)
    best = greedy(problem)
    if effort == "none":
        return depth_first(problem, best)
    rng = Random(seed)
    moves = _MOVES_PER_ROUND // (1 + len(problem.uses) // 1000)  # each is slower on wider masks
    # A round is short for few operands, whose whole job may take less time than a long search.
    sweeps = max(1, min(count * count // 6, moves // count))
    best = min(best, _round(problem, sweeps, rng), key=problem.score)

    sweeps = max(1, min(100 * count, moves // count))
    if effort == "auto":  # search for as long as the contraction would run
        seconds = problem.score(best)[1] / tensor_core_rate(problem.dtype)
        rounds = min(_ROUNDS["high"], int(seconds / (sweeps * count / moves * _SECONDS_PER_ROUND)))
    else:
        rounds = _ROUNDS[effort] - 1
    for done in range(rounds):
        polish = done % 3 == 2  # two fresh starts, then a gentle pass over the best so far
        found = anneal(problem, best, sweeps, rng, heat=0.3) if polish else _round(problem, sweeps, rng)
        best = min(best, found, key=problem.score)
    return depth_first(problem, best)


def _round(problem: Problem, sweeps: int, rng: Random) -> Pairs:
    """Anneal the best of some quick orders."""
    tries = max(1, sweeps // 600)
    starts = [search(problem, rng) for search in (greedy, eliminate) for _ in range(tries)]
    start = min(starts, key=problem.score)
    if problem.minimize != "time":
        return anneal(problem, start, sweeps, rng)
    # Arithmetic alone is a smoother landscape, so it finds the tree's outline, and time refines that.
    outline = anneal(problem, start, sweeps - sweeps // 3, rng, traffic=False)
    return anneal(problem, outline, sweeps // 3 + 1, rng, heat=0.3)


def depth_first(problem: Problem, pairs: Pairs) -> Pairs:
    """The same tree, with each node's hungrier child computed first, which keeps less alive."""
    leaves = len(problem.leaves)
    held = [0.0] * leaves + [problem.size(legs) for legs in problem.legs(pairs)[leaves:]]
    peak = [0.0] * leaves
    ordered = []
    for node, pair in enumerate(pairs, leaves):
        a, b = sorted(pair, key=lambda child: held[child] - peak[child])
        peak.append(max(peak[a], held[a] + peak[b], held[a] + held[b] + held[node]))
        ordered.append((a, b))
    return in_order([(-1, -1)] * leaves + ordered, leaves)
