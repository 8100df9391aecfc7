"""Which steps are products of matrices, and which of the family's kernels runs one."""

from ...planner.cost import LAUNCH_SECONDS, kernel_for
from ...planner.dtypes import itemsize
from ...planner.steps.contraction import Contraction
from ..choice import Choice, Demand
from ..gpu import Gpu
from ..product import Product, number_type, product_of
from ..rounds import parts_of
from ..views import Builder
from . import lanes_launches, launches, tma_launches
from .choice import Timed, estimates

_ROUNDS = (2, 8)  # that are tried where the scratch is short
_ROUNDS_MARGIN = 1.05  # a near tie goes to the choice with fewer launches


def choices(demand: Demand) -> list[Choice]:
    """By their estimated times."""
    contraction, gpu = demand.contraction, demand.gpu
    product = product_of(contraction)
    if product is None:
        return []
    _, m, n, k = map(contraction.size, contraction.groups)
    if kernel_for(m, n, k, number_type(contraction)) == "multiply_sum":
        return []
    timed = lanes_launches.choices(contraction, gpu)
    if contraction.compute != "float64" or gpu.float64_dot:
        timed = [*estimates(demand, product), *timed, *_in_rounds(demand, product)]
    return [choice for _, choice in sorted(timed, key=lambda x: x[0])]


def _in_rounds(demand: Demand, product: Product) -> list[Timed]:
    """Packing a part of the batch at a time needs a part of the scratch."""
    contraction = demand.contraction
    batch, m, n, k = product.sizes(Builder(contraction))
    all_packed = batch * (m * k + k * n + m * n) * itemsize(contraction.compute)
    if not product.batch or demand.scratch >= all_packed:
        return []
    timed = []
    for rounds in _ROUNDS:
        if contraction.extents[product.batch[-1]] >= 2 * rounds:  # so that each part is still a batch
            part, _ = parts_of(contraction, rounds)[0]
            for seconds, choice in estimates(demand._replace(contraction=part, tuning=False), product)[:1]:
                timed.append(
                    (_ROUNDS_MARGIN * rounds * (seconds + LAUNCH_SECONDS), choice._replace(rounds=rounds))
                )
    return timed


def lower(builder: Builder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    if choice.kernel == "lanes":
        return lanes_launches.lower(builder, contraction, choice)
    product = product_of(contraction)
    assert product is not None
    module = tma_launches if choice.kernel == "tma" else launches
    module.lower(builder, product, choice, gpu)
