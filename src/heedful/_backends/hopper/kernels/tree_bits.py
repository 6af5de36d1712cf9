"""A speculative tree as bits, so that a block's mask takes a row only a few registers.

Each token has a row of words, whose bits stand for the keys from a multiple of 32 on. Those before
the tree are set.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.tiles import split_columns

TOKENS = tl.constexpr(32)  # at a time


@triton.jit
def pack_tree(tree, bits, sequence, size):
    words, before = _count_words(size), (sequence.k_len - sequence.q_len) & 31
    places = tl.arange(0, 32)[None, :]
    for first in range(0, tl.minimum(sequence.q_len, size), TOKENS):
        tokens = first + tl.arange(0, TOKENS)
        lines = sequence.batch.to(tl.int64) * size + tokens
        for word in range(words):
            steps = word * 32 + places - before
            inside = (tokens < size)[:, None] & (steps >= 0) & (steps < size)
            is_seen = tl.load(tree + (lines * size)[:, None] + steps, inside, other=1) != 0
            tl.store(
                bits + lines * words + word,
                tl.sum(is_seen.to(tl.int32) << places, 1),
                tokens < size,
            )


@triton.jit
def hide_other_branches(scores, bits, size, sequence, tokens, first_key, columns):
    """A block of scores, of which causality still has to hide its part."""
    words, first_word = _count_words(size), (sequence.k_len - sequence.q_len) >> 5
    if first_key + columns.shape[0] > sequence.k_len - sequence.q_len:
        lines = sequence.batch.to(tl.int64) * size + tl.minimum(tokens, size - 1)
        by_thread, constant = split_columns(columns)
        for index in tl.static_range(columns.shape[0] // 32):
            word = (first_key >> 5) + index - first_word
            seen = tl.load(bits + lines * words + word, (word >= 0) & (word < words), other=-1)
            is_hidden = ((seen[:, None] >> by_thread) & (1 << (constant & 31))) == 0
            scores = tl.where(is_hidden & (constant >> 5 == index), float("-inf"), scores)
    return scores


@triton.jit
def _count_words(size):
    return (size + 62) // 32
