"""Add up a scatter's sorted entries, with no atomics.

Each row of a tile takes a run of entries, and adds them in order. A sum whose position ends within the run is
added to the target, and no other run of the launch ends that position. The run's last sum is left as an entry
for the next launch. So even where all positions are equal, the sums form a tree.
"""

import triton
import triton.language as tl

from ..jit.addressing import fetch_numbers, put_numbers, span


@triton.jit
def differ(entry: tl.tensor, other: tl.tensor, runs: tl.tuple) -> tl.tensor:
    """Return whether two entries go to different elements of the target."""
    apart = (entry >> runs.shift) != (other >> runs.shift)
    if runs.is_batched:
        ones = (tl.full((), 1, tl.int64) << runs.shift) - 1
        first, second = (entry & ones).to(runs.index_type), (other & ones).to(runs.index_type)
        apart |= first // runs.batch_entries != second // runs.batch_entries
    return apart


@triton.jit
def add_runs(
    entries: tl.tensor,
    source: tl.tuple,
    target: tl.tuple,
    left_entries: tl.tensor,
    left: tl.tuple,
    runs: tl.tuple,
) -> None:
    """Sum some runs, for some columns. The last launch has one run, and so nothing that is `left`."""
    across = tl.program_id(0) % runs.tiles_across
    rows = span(tl.program_id(0) // runs.tiles_across, runs.rows, runs.index_type)[:, None]
    columns = span(across, runs.columns, runs.index_type)[None, :]
    first = rows.to(tl.int64) * runs.length
    last = tl.minimum(first + runs.length, runs.entries) - 1
    ones = (tl.full((), 1, tl.int64) << runs.shift) - 1

    real = tl.zeros((runs.rows, runs.columns), runs.sum_type)
    imaginary = tl.zeros((runs.rows, runs.columns), runs.sum_type)
    entry = tl.load(entries + tl.minimum(first, last))
    for step in range(tl.minimum(runs.length, runs.entries).to(tl.int32)):
        place = first + step
        following = tl.load(entries + tl.minimum(place + 1, last))
        element = (entry & ones).to(runs.index_type)
        # An index that is past the end of its axis masks a load or a store.
        row = element if runs.is_first else place.to(runs.index_type)
        x, y = fetch_numbers(source, (tl.where(place <= last, row, runs.entries), columns), runs.sum_type)
        real, imaginary = real + x, imaginary + y
        ends = differ(entry, following, runs)
        if left is None:
            ends |= place == last
        ends &= entry >= 0  # so that no entries, however damaged, write out of bounds
        position = tl.minimum(tl.where(ends, entry >> runs.shift, runs.positions), runs.positions).to(
            runs.index_type
        )
        if runs.is_first:  # the target is still all zeros
            put_numbers(target, (position, element, columns), real, imaginary)
        else:
            x, y = fetch_numbers(target, (position, element, columns), runs.sum_type)
            put_numbers(target, (position, element, columns), x + real, y + imaginary)
        real, imaginary = tl.where(ends, 0, real), tl.where(ends, 0, imaginary)
        entry = following
    if left is not None:
        put_numbers(left, (rows, columns), real, imaginary)
        tl.store(left_entries + rows, entry, (first <= last) & (across == 0))
