"""One pass of a stable radix sort, on 3 bits of each entry.

A block's 8 counts are packed into two int64, so that two sums or scans of vectors take the place of one of a
matrix. A fourth bit would double that work, which is most of a pass.
"""

import triton
import triton.language as tl

from ..jit.addressing import span


@triton.jit
def load_digits(entries: tl.tensor, sorting: tl.tuple) -> tl.tuple:
    """Return a block's entries, and the digit of each. One past the end has the digit 8."""
    places = span(tl.program_id(0), sorting.block, tl.int64)
    inside = places < sorting.entries
    own = tl.load(entries + places, inside, 0)
    return own, tl.where(inside, (own >> sorting.shift).to(tl.int32) & 7, 8)


@triton.jit
def packed_ones(digits: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    """Return a 1 in the 16 bits that count each digit, for the four digits that a word counts."""
    return (digits >> 2 == WORD).to(tl.int64) << ((digits & 3) * 16).to(tl.int64)


@triton.jit
def count_digits(entries: tl.tensor, counts: tl.tensor, sorting: tl.tuple) -> None:
    """Write how many of a block's entries have each digit. The digit is the slower axis of `counts`."""
    _, digits = load_digits(entries, sorting)
    fields = tl.arange(0, 4).to(tl.int64)
    for word in tl.static_range(2):
        found = (tl.sum(packed_ones(digits, word), 0) >> (16 * fields)) & 0xFFFF
        tl.store(counts + (4 * word + fields) * tl.num_programs(0) + tl.program_id(0), found)


@triton.jit
def place_by_digit(entries: tl.tensor, ends: tl.tensor, ordered: tl.tensor, sorting: tl.tuple) -> None:
    """Move a block's entries to their places. `ends` has the running sums of the counts."""
    own, digits = load_digits(entries, sorting)
    ranks = tl.zeros_like(own)  # among the block's entries of the same digit, from 1
    for word in tl.static_range(2):
        ranks = tl.where(digits >> 2 == word, tl.cumsum(packed_ones(digits, word), 0), ranks)
    ranks = (ranks >> ((digits & 3) * 16).to(tl.int64)) & 0xFFFF
    count = digits.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    inside = digits < 8
    start = tl.load(ends + count - 1, inside & (count > 0), 0)
    tl.store(ordered + start + ranks - 1, own, inside)
