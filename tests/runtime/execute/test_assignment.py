import random

import pytest

from triton_einsum.planner.einsum_plan import cheapest_tree
from triton_einsum.planner.ir.build import RESULT, Arguments
from triton_einsum.planner.options import Options
from triton_einsum.planner.transforms.pairwise import pairwise_graph
from triton_einsum.runtime import assignment
from triton_einsum.runtime.arguments import graph_of
from triton_einsum.runtime.arrays.blocks import MemoryArray, read_block
from triton_einsum.runtime.arrays.workspace import Workspace
from triton_einsum.runtime.executor import open_engine, prepare

from ...oracles import all_terms, random_semiring_einsum, semiring_einsum


@pytest.mark.parametrize("semiring", ["max-plus", "min-plus", "max-times"])
def test_one_best_term_among_many_ties(monkeypatch, semiring):
    rng, options = random.Random(semiring), Options(device="cpu")
    for _ in range(40):
        monkeypatch.setattr(assignment, "_PIECE_ELEMENTS", rng.choice([1, 5, 1000]))
        dtype = rng.choice(["float32", "bfloat16", "int8"])
        equation, arrays = random_semiring_einsum(rng, semiring, dtype, scalar=True)
        sources = Arguments(tuple(arrays)).map(MemoryArray)
        network = graph_of(equation, False, sources.map(lambda x: x.operand), dtype, semiring).network
        graph = pairwise_graph(network, cheapest_tree(network, options))
        with Workspace() as workspace, open_engine(options) as engine:
            files = {name: workspace.stage_file(0, graph.arrays()[name]) for name in graph.outputs}
            prepare(graph, options, engine).run(sources.by_name(), files)
            indices = assignment.best_indices(graph, sources.by_name() | files)
            score = float(read_block(files[RESULT], ()))
        terms, labels = all_terms(equation, arrays, semiring)
        assert set(indices) == set(network.names)
        assert (
            terms[tuple(indices.get(x, 0) for x in labels)]
            == score
            == semiring_einsum(equation, arrays, semiring)
        )
