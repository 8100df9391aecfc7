"""Searches for a contraction path of many operands, in rounds of simulated annealing.

Effort is counted in moves and never in seconds, so that plans are reproducible.
A move is one proposed rotation, and a sweep is a move at every node.
A round is about the work of annealing one tree.

The first round is short, and runs in this process. Further rounds are a tournament on all cores: many initial
trees get a short trial, and the best get a long one. Where annealing ends depends mostly on where it starts,
and a short trial already shows that. Trials are independent and have their own seeds, so the number of cores
changes no result.
"""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple, Protocol

from ..rounding import ceil_div
from .absorb import SimplifiedProblem
from .anneal import HOT, WARM, anneal
from .greedy import eliminate, greedy
from .halving import Chunks
from .problem import Problem
from .sweeps import sweeps_across
from .tree import NO_CHILDREN, Pairs, Score, Tree

# These are not measured one by one: `python -m benchmarks.planning` judges the search as a whole.
_FURTHER_ROUNDS = {"low": 0, "medium": 3, "high": 11}
_MOVES_PER_ROUND = 800_000  # on narrow masks, which keeps a round to about a second
_MOVES_PER_SECOND = 1e6  # assumed; a clock would make the plan depend on the machine
_LABELS_PER_SLOWDOWN = 1500  # a move takes 1 + labels / _LABELS_PER_SLOWDOWN times as long as on narrow masks
_SWEEPS_PER_OPERAND = 100  # at most, in any round
_FIRST_ROUND_DIVISOR = 6  # the first round has operands**2 / 6 sweeps: 13 for 9 operands
_USEFUL_SWEEPS = 200  # fewer hardly change a tree's structure, so a further round is lengthened to this
_MOST_MOVES_PER_ROUND = 3 * _MOVES_PER_ROUND  # the limit on that lengthening
_MOST_AUTO_MOVES = 9_000_000  # in all the further rounds of `auto`
# One round leaves a large network's path far from the best, so `auto` adds a round for every 150 operands.
_OPERANDS_PER_ROUND = 150
_SMALL_JOB = 1e9  # multiply-adds; `auto` adds no round for less, which even a CPU computes within one


def _moves_per_sweep(problem: Problem) -> float:
    return len(problem.leaves) * (1 + problem.label_count / _LABELS_PER_SLOWDOWN)


def first_sweeps(problem: Problem, operands: int) -> int:
    """Return the number of sweeps in the first round. `operands` includes those that were absorbed.

    Few operands get few sweeps, since their whole job may take less time than a long search.
    """
    most = int(_MOVES_PER_ROUND / _moves_per_sweep(problem))
    return max(1, min(operands**2 // _FIRST_ROUND_DIVISOR, _SWEEPS_PER_OPERAND * len(problem.leaves), most))


def further_sweeps(problem: Problem) -> int:
    """Return the number of sweeps in each round after the first."""
    moves = _moves_per_sweep(problem)
    affordable = max(_MOVES_PER_ROUND / moves, min(_USEFUL_SWEEPS, _MOST_MOVES_PER_ROUND / moves), 1)
    return min(int(affordable), _SWEEPS_PER_OPERAND * len(problem.leaves))


def further_rounds(problem: Problem, effort: str, multiply_adds: float) -> int:
    """Return the number of rounds after the first.

    Under `auto`, the search takes about as long as the best path so far, of `multiply_adds`, would run.
    """
    if effort != "auto":
        return _FURTHER_ROUNDS[effort]
    if multiply_adds < _SMALL_JOB:
        return 0
    # Each round also builds initial trees, so it never costs less than `_USEFUL_SWEEPS` sweeps.
    round_moves = max(further_sweeps(problem), _USEFUL_SWEEPS) * _moves_per_sweep(problem)
    run_seconds = multiply_adds / problem.target.rate(problem.dtype)
    by_time = run_seconds * _MOVES_PER_SECOND / max(round_moves, _MOVES_PER_ROUND)
    by_size = len(problem.leaves) / _OPERANDS_PER_ROUND
    most = max(1, min(_FURTHER_ROUNDS["high"], _MOST_AUTO_MOVES / round_moves))
    return int(min(max(by_time, by_size), most))


# The tournament's shape. Like the effort's constants, these are judged only as a whole.
_STARTS_PER_ROUND = 2
_ROUNDS_PER_FINALIST = 3  # a third of the work tries starts, a third anneals the best, and a third polishes
_FINALISTS_POLISHED = 2
_FAILURE = "a process of the search for an order failed: {}; the effort `low` starts none"
_SEED_BITS = 64


class TournamentEntry(NamedTuple):
    """A candidate path with its slices, in the form that is sent between processes."""

    score: Score
    pairs: Pairs
    chunks: Chunks


class TournamentSearch(Protocol):
    """The two moves of a search that a tournament runs. It is pickled for the worker processes."""

    def qualify(self, number: int, rng: Random) -> TournamentEntry:
        """Build an initial tree, whose kind depends on `number`, and return it after a short trial."""

    def improve(self, entry: TournamentEntry, gently: bool, rng: Random) -> TournamentEntry:
        """Return the entry after one round of annealing. `gently` keeps the tree's coarse structure."""


def start_of(kind: str, problem: Problem, rng: Random) -> Tree:
    """Return an initial tree of this kind. Call it only in a worker process, as METIS requires.

    pymetis has no wheel for some platforms. Without it, the two greedy kinds replace the two that need it.
    """
    starts: dict[str, Callable[[Problem, Random], Tree]] = {"greedy": greedy, "eliminate": eliminate}
    try:
        from .dissection import bisect_by_fronts, dissect
    except ImportError:
        starts |= {"dissect": eliminate, "fronts": greedy}
    else:
        starts |= {"dissect": dissect, "fronts": bisect_by_fronts}
    return starts[kind](problem, rng)


def winner(search: TournamentSearch, best: TournamentEntry, rounds: int, rng: Random) -> TournamentEntry:
    """Run a tournament of about `rounds` rounds, in which `best` takes part, and return its best entry."""
    if not rounds:
        return best
    from ..process_pool import ProcessPool

    entries = [best]
    with ProcessPool() as workers:

        def play(trials: Sequence[Callable[[Random], TournamentEntry]]) -> None:
            entries.extend(
                workers.map([partial(x, Random(rng.getrandbits(_SEED_BITS))) for x in trials], _FAILURE)
            )
            entries.sort(key=lambda entry: entry.score)

        play([partial(search.qualify, number) for number in range(_STARTS_PER_ROUND * rounds)])
        play([partial(search.improve, x, False) for x in entries[: ceil_div(rounds, _ROUNDS_PER_FINALIST)]])
        polished = [entries[i % _FINALISTS_POLISHED] for i in range(rounds // _ROUNDS_PER_FINALIST)]
        play([partial(search.improve, x, True) for x in polished])
    return entries[0]


# The rounds' shape. These too are judged only as a whole.
_SWEEPS_PER_START = 600  # the first round tries one more pair of greedy trees for every 600 sweeps
_REFINING_DIVISOR = 3  # a third of a round's sweeps count memory traffic
_STARTS = ("dissect", "fronts", "dissect", "fronts", "dissect", "eliminate", "dissect", "greedy")  # in turn
# One plan serves every device, so a run is priced at the rate of a CPU with many cores.
_MULTIPLY_ADDS_PER_SECOND = 1e11
_LIKELY_RUNS = 1000  # of a plan that Python remembers
_PROBING_SWEEPS, _CLEARLY_BETTER = 10, 0.95  # so many sweeps must bring the multiply-adds down to this share
_FEWEST_SWEEPS = 100  # of a round. Making its greedy trees takes as long
_LIKE_PEAK = 1.25  # a tree that holds more than this many times the least memory is not the smallest
_TRIES = 2  # initial trees of one kind, of which a trial takes the best
_TRIAL_DIVISOR = 6  # a trial has a sixth of a round's sweeps
_NEGLIGIBLE_SHARE = 0.01  # if absorbing costs less than this share of a path, its own order does not matter


def search_in_rounds(problem: Problem, effort: str, seed: int) -> Tree:
    """Return the best tree found by rank simplification, annealing and, with enough effort, a tournament."""
    if effort == "none":
        return depth_first(greedy(problem))
    best = _searched(problem, effort, Random(seed))
    if problem.minimize == "size":
        # The largest size changes at few moves, which misleads annealing. So other trees compete.
        by_flops = Tree(problem, _searched(problem.minimizing("flops"), effort, Random(seed)).pairs)
        best = _leanest([best, by_flops, *sweeps_across(problem)])
    return depth_first(best)


def _leanest(trees: list[Tree]) -> Tree:
    """Return the best tree by its score, but not one that holds many of its largest tensors at once."""
    least = min(x.score().objective for x in trees)
    peaks = [(_lean_order(x)[1], x) for x in trees if x.score().objective == least]
    allowed = _LIKE_PEAK * min(peak for peak, _ in peaks)
    return min((x for peak, x in peaks if peak <= allowed), key=Tree.score)


def _searched(problem: Problem, effort: str, rng: Random) -> Tree:
    simplified, operands = SimplifiedProblem(problem), len(problem.leaves)
    quick = greedy(simplified.problem)
    negligible = simplified.absorbing_cost / _NEGLIGIBLE_SHARE  # a costlier path hides the absorbing
    matters = negligible > quick.multiply_adds()  # in a matrix chain, absorbing is all the work
    quick = greedy(problem) if matters else quick
    searched, sweeps = quick.problem, first_sweeps(quick.problem, operands)
    if effort == "auto" and problem.minimize == "time":
        quick, sweeps = _probed(quick, sweeps, Random(0))
    best = _first_round(quick, sweeps, rng) if sweeps else quick
    if rounds := further_rounds(searched, effort, best.multiply_adds()):
        search = _PathSearch(searched, further_sweeps(searched))
        best = Tree(searched, winner(search, _entry(best), rounds, rng).pairs)
    if not matters:
        best = simplified.expanded(best)
        if sweeps and negligible > best.multiply_adds():
            polishing = first_sweeps(problem, operands) // _TRIAL_DIVISOR
            polishing = min(polishing, sweeps) if sweeps < first_sweeps(searched, operands) else polishing
            best = min(best, anneal(best, polishing, rng, initial_temperature=WARM), key=Tree.score)
    return best


def _worth(tree: Tree, runs: int = 1) -> float:
    """Return the sweeps that take as long as so many runs of a tree. More could not save their own time."""
    seconds = runs * tree.multiply_adds() / _MULTIPLY_ADDS_PER_SECOND
    return seconds * _MOVES_PER_SECOND / _moves_per_sweep(tree.problem)


def _probed(quick: Tree, sweeps: int, rng: Random) -> tuple[Tree, int]:
    """Return the best tree so far, and how many of the first round's sweeps are worth their time.

    A few sweeps show whether the greedy tree is easily bettered. If not, it is likely near the best, as in a
    chain, and a search must pay within one run.
    """
    if _worth(quick) >= sweeps:
        return quick, sweeps
    probe = anneal(quick, _PROBING_SWEEPS, rng, WARM, traffic=False)
    is_easily_bettered = probe.multiply_adds() < _CLEARLY_BETTER * quick.multiply_adds()
    worth = int(min(sweeps, _worth(quick, _LIKELY_RUNS if is_easily_bettered else 1)))
    best = min(quick, probe, key=Tree.score) if is_easily_bettered else quick
    return best, worth if worth >= min(sweeps, _FEWEST_SWEEPS) else 0


def _first_round(quick: Tree, sweeps: int, rng: Random) -> Tree:
    """Anneal the best of some greedy trees, and return the better of that and `quick`.

    A small network's round is short, and where it ends is much a matter of chance. So while the best tree is
    still costly, it starts again, up to the work of a whole round.
    """
    problem, best, spent = quick.problem, quick, 0
    tries, most = max(1, sweeps // _SWEEPS_PER_START), _MOVES_PER_ROUND / _moves_per_sweep(quick.problem)
    while not spent or spent + sweeps <= min(most, _worth(best)):
        starts = [search(problem, rng) for search in (greedy, eliminate) for _ in range(tries)]
        best = min(best, _annealed(min(starts, key=Tree.score), sweeps, rng), key=Tree.score)
        spent += sweeps + _FEWEST_SWEEPS
    return best


def _annealed(start: Tree, sweeps: int, rng: Random, temperature: float = HOT) -> Tree:
    if start.problem.minimize != "time":
        return anneal(start, sweeps, rng, temperature)
    # Flops alone give a smoother landscape, so they find the tree's structure, and time then refines it.
    refining = sweeps // _REFINING_DIVISOR
    outline = anneal(start, sweeps - refining, rng, temperature, traffic=False)
    return anneal(outline, refining + 1, rng, initial_temperature=WARM)


def _entry(tree: Tree) -> TournamentEntry:
    return TournamentEntry(tree.score(), tree.pairs, chunks={})


class _PathSearch(NamedTuple):
    """The `TournamentSearch` for a path without slices."""

    problem: Problem
    sweeps: int  # in a round

    def qualify(self, number: int, rng: Random) -> TournamentEntry:
        starts = [start_of(_STARTS[number % len(_STARTS)], self.problem, rng) for _ in range(_TRIES)]
        start = min(starts, key=Tree.multiply_adds)
        return _entry(_annealed(start, self.sweeps // _TRIAL_DIVISOR, rng, WARM))

    def improve(self, entry: TournamentEntry, gently: bool, rng: Random) -> TournamentEntry:
        tree = Tree(self.problem, entry.pairs)
        if gently:
            return _entry(anneal(tree, self.sweeps, rng, WARM))
        return _entry(_annealed(tree, self.sweeps, rng))


def depth_first(tree: Tree) -> Tree:
    """Return the same tree with the children of each node ordered to minimise peak memory."""
    return Tree.from_children(tree.problem, _lean_order(tree)[0])


def _lean_order(tree: Tree) -> tuple[list[tuple[int, int]], float]:
    """Return each node's children in the order that holds the fewest elements at once, and that number."""
    # For each node, in elements: its result, and the peak of live memory while it is computed.
    # Operands are live under any order, so they count as 0.
    held = [0.0] * tree.leaf_count + [tree.problem.size(tree.legs[node]) for node in tree.internal_nodes]
    peak = [0.0] * tree.leaf_count
    children = [NO_CHILDREN] * tree.leaf_count
    for node, (first, second) in zip(tree.internal_nodes, tree.pairs):
        if peak[second] - held[second] > peak[first] - held[first]:
            first, second = second, first
        making_second = held[first] + peak[second]
        last_step = held[first] + held[second] + held[node]
        peak.append(max(peak[first], making_second, last_step))
        children.append((first, second))
    return children, peak[-1]
