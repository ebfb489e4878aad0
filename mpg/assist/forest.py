"""Extremely randomised trees (Geurts, Ernst and Wehenkel, 2006) on 16-bit features.

Unlike in scikit-learn, each node's random state derives from its path from the root. A new example
thus changes few nodes, and predictions stay stable from click to click.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mpg.compiled import compiled
from mpg.geometry.feature_table import FeatureRows
from mpg.threads import THREAD_COUNT, map_in_threads

SPLIT_CANDIDATE_COUNT = 24  # random splits that a node chooses among
CHUNK_ROWS = 512  # rows that traverse a tree together; their features fit in the level 2 cache
WORD_ROWS = 64  # rows whose membership of a node is one word of a bit mask
# Cancelling waits for the running tasks, so their work is limited.
MAX_TASK_EXAMPLES = 20_000  # examples times trees, when fitting
MAX_TASK_NODES = 4_000_000  # chunks times nodes, when predicting


@dataclass(frozen=True, eq=False)
class Forest:
    """Stores T decision trees as one array of nodes.

    A row goes to node `child + (row[feature] > threshold)`. A leaf is its own child.
    """

    nodes: np.ndarray  # (T, M, 4) int32 rows of feature, threshold, child and class
    class_count: int

    @classmethod
    def fit(
        cls, rows: np.ndarray, classes: np.ndarray, feature_indices: np.ndarray, bags: np.ndarray
    ) -> Self:
        """Fit T trees to (N, F) int16 `rows` and their `classes`, weighting all classes equally.

        `classes` are numbered from 0. Splits draw from `feature_indices`, and the (T, N) mask
        `bags` selects each tree's examples.
        """
        columns, class_counts = np.ascontiguousarray(rows.T), np.bincount(classes)
        examples = (
            len(class_counts),
            columns,
            classes.astype(np.int64),
            1 / class_counts[classes],
            feature_indices,
        )
        nodes = np.zeros((len(bags), 2 * len(rows), 4), np.int32)

        def fit_trees(trees: range) -> list[int]:
            """Fit these trees in place, and return the node count of each."""
            return [_fit_tree(nodes[t], t, np.flatnonzero(bags[t]), *examples) for t in trees]

        task_trees = 1 + min(len(bags) // THREAD_COUNT, MAX_TASK_EXAMPLES // len(rows))
        tree_groups = [
            range(len(bags))[t : t + task_trees] for t in range(0, len(bags), task_trees)
        ]
        node_count = max(size for sizes in map_in_threads(fit_trees, tree_groups) for size in sizes)
        return cls(np.ascontiguousarray(nodes[:, :node_count]), len(class_counts))

    def __getitem__(self, trees: slice) -> Self:
        return type(self)(np.ascontiguousarray(self.nodes[trees]), self.class_count)

    def predict_votes(self, rows: FeatureRows) -> np.ndarray:
        """Return the (N, K) fraction of the trees that predict each class for (N, F) `rows`."""
        votes = np.zeros((len(rows), self.class_count), np.float32)
        max_chunks = MAX_TASK_NODES // self.nodes[:, :, 0].size
        task_rows = CHUNK_ROWS * (1 + min(len(rows) // (CHUNK_ROWS * THREAD_COUNT), max_chunks))
        task_starts = range(0, len(rows), task_rows)

        def count_task_votes(task_start: int) -> None:
            """Count the votes for `task_rows` of the rows."""
            for start in range(task_start, min(task_start + task_rows, len(rows)), CHUNK_ROWS):
                chunk = slice(start, start + CHUNK_ROWS)
                _count_votes(self.nodes, _to_padded_columns(rows[chunk]), votes[chunk])

        list((map_in_threads if len(task_starts) > 1 else map)(count_task_votes, task_starts))
        return votes / len(self.nodes)


def _to_padded_columns(rows: np.ndarray) -> np.ndarray:
    """Return the contiguous int16 transpose of `rows`, padded to a multiple of `WORD_ROWS` rows."""
    if padding := -len(rows) % WORD_ROWS:
        rows = np.concatenate([rows, np.zeros((padding, rows.shape[1]), rows.dtype)])
    return np.ascontiguousarray(rows.T, np.int16)


@compiled(forceinline=True)
def _advance_random_state(state: np.uint64) -> np.uint64:
    """Return the SplitMix64 random number that follows `state`."""
    state += np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@compiled(fastmath=True)
def _find_best_split(
    members: np.ndarray,
    class_weights: np.ndarray,
    state: np.uint64,
    columns: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    feature_indices: np.ndarray,
) -> tuple[int, int]:
    """Return the feature and threshold, among random candidates, with the least Gini impurity.

    The feature is -1 if every candidate is constant over the examples `members`.
    """
    lower_weights, total = np.empty_like(class_weights), class_weights.sum()
    best_split, best_purity, candidate_count = (-1, 0), 0.0, 0
    for _ in range(4 * SPLIT_CANDIDATE_COUNT):
        state = _advance_random_state(state)
        feature = feature_indices[np.int64(state >> np.uint64(33)) % len(feature_indices)]
        low = high = np.int64(columns[feature, members[0]])
        for member in members:
            low, high = min(low, columns[feature, member]), max(high, columns[feature, member])
        if low == high:
            continue
        threshold = int(low + ((high - low) * np.int64(state & np.uint64(0xFFFF)) >> 16))
        lower_weights[:] = 0
        for member in members:
            lower_weights[classes[member]] += weights[member] * (
                columns[feature, member] <= threshold
            )
        lower_total = lower_squares = upper_squares = 0.0
        for k in range(len(class_weights)):
            lower_total += lower_weights[k]
            lower_squares += lower_weights[k] ** 2
            upper_squares += (class_weights[k] - lower_weights[k]) ** 2
        purity = lower_squares / lower_total + upper_squares / (total - lower_total)
        if purity > best_purity:
            best_split, best_purity = (feature, threshold), purity
        candidate_count += 1
        if candidate_count == SPLIT_CANDIDATE_COUNT:
            break
    return best_split


@compiled
def _fit_tree(
    nodes: np.ndarray,
    seed: int,
    example_indices: np.ndarray,
    class_count: int,
    columns: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    feature_indices: np.ndarray,
) -> int:
    """Fill `nodes` by splitting the examples until each leaf is pure. Return the node count."""
    class_weights, node_count = np.empty(class_count), 1
    pending = [(0, 0, len(example_indices), _advance_random_state(np.uint64(seed)))]
    while pending:
        node, start, stop, state = pending.pop()
        members = example_indices[start:stop]
        class_weights[:] = 0
        for member in members:
            class_weights[classes[member]] += weights[member]
        feature, threshold = -1, 0
        if np.count_nonzero(class_weights) > 1:
            feature, threshold = _find_best_split(
                members, class_weights, state, columns, classes, weights, feature_indices
            )
        if feature < 0:
            nodes[node] = (0, 2**15, node, np.int64(class_weights.argmax()))
            continue
        middle = start
        for slot in range(start, stop):
            if columns[feature, example_indices[slot]] <= threshold:
                example_indices[slot], example_indices[middle] = (
                    example_indices[middle],
                    example_indices[slot],
                )
                middle += 1
        nodes[node] = (feature, threshold, node_count, 0)
        pending.append((node_count, start, middle, _advance_random_state(state ^ np.uint64(1))))
        pending.append((node_count + 1, middle, stop, _advance_random_state(state ^ np.uint64(2))))
        node_count += 2
    return node_count


@compiled
def _count_votes(nodes: np.ndarray, columns: np.ndarray, votes: np.ndarray) -> None:
    """Write the number of trees that predict each class for (F, N) `columns` to `votes`.

    `votes` has a row for each of the N rows but the padding. Each node tests every row, and keeps
    its members as a bit mask, which is many times faster than following each row down the tree.
    """
    word_count = columns.shape[1] // WORD_ROWS
    counts = np.zeros((votes.shape[1], columns.shape[1]), np.int16)
    stack = np.empty(nodes.shape[1], np.int32)
    members = np.empty((len(stack), word_count), np.uint64)  # of each node on the stack
    for tree in range(len(nodes)):
        stack[0], members[0], top = 0, ~np.uint64(0), 0
        while top >= 0:
            node = stack[top]
            if node < 0:  # a lower child without members
                top -= 1
                continue
            feature, threshold, child = (
                nodes[tree, node, 0],
                nodes[tree, node, 1],
                nodes[tree, node, 2],
            )
            if child == node:
                for word in range(word_count):
                    _increment_word(counts, nodes[tree, node, 3], word, members[top, word])
                top -= 1
                continue
            any_lower = any_upper = np.uint64(0)
            for word in range(word_count):
                mask = members[top, word]
                upper = mask & _compare_word(columns, feature, word, np.int16(threshold))
                members[top, word], members[top + 1, word] = mask ^ upper, upper
                any_lower, any_upper = any_lower | mask ^ upper, any_upper | upper
            stack[top], stack[top + 1] = child if any_lower else -1, child + 1
            top += any_upper != 0
    for row in range(len(votes)):
        for class_index in range(len(counts)):
            votes[row, class_index] = counts[class_index, row]


# Numba's vectoriser does not convert between vector lanes and bits, so these two emit LLVM IR.
# Each takes a C-contiguous int16 array, and acts on elements `WORD_ROWS * word` onwards of a row.
_WORD = ir.VectorType(ir.IntType(16), WORD_ROWS)


# Numba removes an intrinsic's first parameter, which its type stubs do not express.
_define_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


@_define_intrinsic
def _compare_word(_: Any, array: Any, row: Any, word: Any, threshold: Any) -> Any:
    """Return the bit mask of the elements that exceed `threshold`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a load, a comparison with a broadcast value and a cast to bits."""
        values = builder.load(_emit_word_address(context, builder, signature, arguments), align=2)
        first_lane = builder.insert_element(_WORD(None), arguments[3], ir.IntType(32)(0))
        lane_indices = ir.VectorType(ir.IntType(32), WORD_ROWS)(None)
        thresholds = builder.shuffle_vector(first_lane, first_lane, lane_indices)
        return builder.bitcast(builder.icmp_signed(">", values, thresholds), ir.IntType(WORD_ROWS))

    return types.uint64(array, types.int64, types.int64, types.int16), generate_code


@_define_intrinsic
def _increment_word(_: Any, array: Any, row: Any, word: Any, mask: Any) -> Any:
    """Add 1 to the elements whose bits are set in `mask`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        """Emit a cast from bits, a load, an addition and a store."""
        address = _emit_word_address(context, builder, signature, arguments)
        bits = builder.bitcast(arguments[3], ir.VectorType(ir.IntType(1), WORD_ROWS))
        sums = builder.add(builder.load(address, align=2), builder.zext(bits, _WORD))
        builder.store(sums, address, align=2)

    return types.void(array, types.int64, types.int64, types.uint64), generate_code


def _emit_word_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of the word that the first three `arguments` select."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    row_start = builder.mul(arguments[1], builder.extract_value(array.shape, 1))
    start = builder.add(row_start, builder.mul(arguments[2], ir.IntType(64)(WORD_ROWS)))
    return builder.bitcast(builder.gep(array.data, [start]), _WORD.as_pointer())
