"""The planner's multiply-adds beside the best known, and its time: `python -m benchmarks.planning`."""

import json
import time
from statistics import geometric_mean, median

import click

from triton_einsum.planner.language.network import Operand, network_of
from triton_einsum.planner.search.order import EFFORTS, find_order
from triton_einsum.planner.search.problem import Problem
from triton_einsum.runtime.report.tables import table

from .common import FOLDER


@click.command(help=__doc__)
@click.option("--effort", type=click.Choice(EFFORTS), default="auto", show_default=True)
def main(effort: str) -> None:
    rows, large = [], []
    for case in json.loads((FOLDER / "suites/networks.json").read_text()):
        operands = [Operand(tuple(shape), "float32") for shape in case["shapes"]]
        network, start = network_of(case["equation"], operands, "float32"), time.perf_counter()
        tree = find_order(Problem.of(network, "flops"), effort, seed=0)
        seconds, best = time.perf_counter() - start, case["best_log10_macs"]
        ratio, peer = tree.score().objective / 10**best, 10 ** (case["opt_einsum_auto_log10_macs"] - best)
        rows.append([case["name"], len(operands), f"{ratio:.3g}", f"{seconds:.3f}", f"{peer:.3g}"])
        large += [(ratio, seconds, peer)] * (len(operands) > 40)
    ratios, times, peers = zip(*large)
    means = [f"{geometric_mean(ratios):.3g}", f"{median(times):.3f}", f"{geometric_mean(peers):.3g}"]
    rows.append(["above 40: mean, median", "", *means])
    click.echo("\n".join(table(["network", "operands", "of best", "seconds", "opt_einsum"], rows, left=1)))


if __name__ == "__main__":
    main()
