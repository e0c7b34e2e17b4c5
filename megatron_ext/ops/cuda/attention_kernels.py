"""Flash attention (Dao 2023) for packed samples, in Triton.

The grid is (tiles, heads, samples): each program computes one tile of one head of one sample. The
backward pass is two kernels, so the query, key and value gradients need no atomics and are bitwise
reproducible.
"""

# mypy: ignore-errors
import triton
import triton.language as tl

from megatron_ext.ops.cuda.masks import derive_dropout_key, is_kept

LOG2_E = tl.constexpr(1.4426950408889634)
ALIGNMENT = tl.constexpr(128)  # a multiple of every tile size


@triton.jit
def _derive_head_dropout_key(Seed, DROPOUT_THRESHOLD: tl.constexpr):
    return derive_dropout_key(
        Seed, tl.program_id(2) * tl.num_programs(1) + tl.program_id(1), DROPOUT_THRESHOLD
    )


@triton.jit
def _get_statistics_offset(query_start, query_count, HEADS: tl.constexpr):
    """Return the offset of this head's per-query statistics, which are padded to full tiles.

    Because of the padding, their loads and stores need no mask.
    """
    sample_offset = (query_start // ALIGNMENT + tl.program_id(2)) * HEADS
    return (sample_offset + tl.program_id(1) * tl.cdiv(query_count, ALIGNMENT)) * ALIGNMENT


@triton.jit
def _load_segment_bounds(CuSeqlens):
    start = tl.load(CuSeqlens + tl.program_id(2))
    return start.to(tl.int64), tl.load(CuSeqlens + tl.program_id(2) + 1) - start


@triton.jit
def _get_tile_pointers(
    Base, rows, length, STRIDE: tl.constexpr, HEAD_SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr
):
    """Return the pointers and mask of a head's `rows`, padded to PADDED_SIZE columns."""
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    in_bounds = rows[:, None] < length
    if HEAD_SIZE < PADDED_SIZE:
        in_bounds = in_bounds & (columns < HEAD_SIZE)
    return Base + rows[:, None] * STRIDE + columns, in_bounds


@triton.jit
def _load_tile(
    Base, rows, length, STRIDE: tl.constexpr, HEAD_SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr
):
    pointers, in_bounds = _get_tile_pointers(Base, rows, length, STRIDE, HEAD_SIZE, PADDED_SIZE)
    return tl.load(pointers, in_bounds, 0.0)


@triton.jit
def _store_tile(Base, rows, length, value, STRIDE: tl.constexpr, HEAD_SIZE: tl.constexpr):
    pointers, in_bounds = _get_tile_pointers(Base, rows, length, STRIDE, HEAD_SIZE, value.shape[1])
    tl.store(pointers, value.to(Base.dtype.element_ty), in_bounds)


@triton.jit
def _get_window_range(
    tile_start, length, TILE: tl.constexpr, WINDOW_LEFT: tl.constexpr, WINDOW_RIGHT: tl.constexpr
):
    """Return the range of keys in the window of a query tile, or of queries for a key tile."""
    start = 0
    stop = length
    if WINDOW_LEFT is not None:
        start = tl.maximum(tile_start - WINDOW_LEFT, 0) // TILE * TILE
    if WINDOW_RIGHT is not None:
        stop = tl.minimum(tile_start + TILE + WINDOW_RIGHT, length)
    return start, stop


@triton.jit
def _compute_scores(
    left,
    right,
    queries,
    keys,
    Bias,
    max_distance,
    SCALE: tl.constexpr,
    WINDOW_LEFT: tl.constexpr,
    WINDOW_RIGHT: tl.constexpr,
):
    """Return the masked scores without SCALE, which callers apply inside the exponential."""
    scores = _multiply_tiles(left, tl.trans(right))
    if Bias is not None:
        bias = tl.load(Bias + (2 * tl.program_id(1) + 1) * max_distance + keys - queries)
        scores += bias * (1 / SCALE)
    if WINDOW_LEFT is not None:
        scores = tl.where(keys >= queries - WINDOW_LEFT, scores, float("-inf"))
    if WINDOW_RIGHT is not None:
        scores = tl.where(keys <= queries + WINDOW_RIGHT, scores, float("-inf"))
    return scores


@triton.jit
def _accumulate_bias_gradient(GradBias, max_distance, offset, tile):
    """Sum a square `tile` along its diagonals, into this program's row of `GradBias`.

    `offset` is the relative position (key minus query) of `tile[0, 0]`.
    """
    TILE: tl.constexpr = tile.shape[0]
    program_index = tl.program_id(2).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    row_index = program_index * tl.num_programs(1) + tl.program_id(1)
    GradBias += (2 * row_index + 1) * max_distance + offset
    indices = tl.arange(0, TILE)
    columns = indices[:, None] + indices[None, :]
    skewed = tl.gather(tile, columns % TILE, 1)  # each diagonal becomes a column
    # Each address receives at most two additions, so their order cannot change the sum.
    tl.atomic_add(
        GradBias + indices, tl.sum(tl.where(columns < TILE, skewed, 0.0), 0), sem="relaxed"
    )
    lower_sums = tl.sum(tl.where(columns < TILE, 0.0, skewed), 0)
    tl.atomic_add(GradBias + indices - TILE, lower_sums, sem="relaxed")


@triton.jit
def _multiply_tiles(left, right, accumulator=None):
    # "ieee" keeps fp32 inputs out of TF32; it does not affect 16-bit ones.
    return tl.dot(left.to(right.dtype), right, accumulator, input_precision="ieee")


@triton.jit(do_not_specialize=["Seed"])
def compute_attention(
    Q, K, V, Bias, Out, LogSumExp, CuSeqlensQ, CuSeqlensK, Seed, max_distance,
    SCALE: tl.constexpr, DROPOUT_THRESHOLD: tl.constexpr, WINDOW_LEFT: tl.constexpr,
    WINDOW_RIGHT: tl.constexpr, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Write the output and the base-2 log-sum-exp of the scores for one tile of queries."""
    tile_start = tl.program_id(0) * TILE
    head = tl.program_id(1)
    query_start, query_count = _load_segment_bounds(CuSeqlensQ)
    if tile_start >= query_count:
        return
    key_start, key_count = _load_segment_bounds(CuSeqlensK)
    query_head = query_start * HEADS + head
    key_head = key_start * HEADS + head
    queries = tile_start + tl.arange(0, TILE)
    q = _load_tile(
        Q + query_head * Q_STRIDE, queries, query_count, HEADS * Q_STRIDE, HEAD_SIZE, PADDED_SIZE
    )
    dropout_key = _derive_head_dropout_key(Seed, DROPOUT_THRESHOLD)

    row_max = tl.full([TILE], -1e30, tl.float32)  # finite, so that a fully masked tile gives no NaN
    row_sum = tl.zeros([TILE], tl.float32)
    out = tl.zeros([TILE, PADDED_SIZE], tl.float32)
    start, stop = _get_window_range(tile_start, key_count, TILE, WINDOW_LEFT, WINDOW_RIGHT)
    for inner_start in range(start, stop, TILE):
        keys = inner_start + tl.arange(0, TILE)
        k = _load_tile(
            K + key_head * K_STRIDE, keys, key_count, HEADS * K_STRIDE, HEAD_SIZE, PADDED_SIZE
        )
        v = _load_tile(
            V + key_head * K_STRIDE, keys, key_count, HEADS * K_STRIDE, HEAD_SIZE, PADDED_SIZE
        )
        scores = _compute_scores(
            q, k, queries[:, None], keys[None, :], Bias, max_distance, SCALE, WINDOW_LEFT,
            WINDOW_RIGHT,
        )  # fmt: skip
        if inner_start + TILE > key_count:
            scores = tl.where(keys[None, :] < key_count, scores, float("-inf"))
        new_row_max = tl.maximum(row_max, tl.max(scores, 1) * (SCALE * LOG2_E))
        weights = tl.exp2(scores * (SCALE * LOG2_E) - new_row_max[:, None])
        correction = tl.exp2(row_max - new_row_max)
        row_sum = row_sum * correction + tl.sum(weights, 1)
        if DROPOUT_THRESHOLD > 0:
            keep_mask = is_kept(dropout_key, queries[:, None], keys[None, :], DROPOUT_THRESHOLD)
            # With a constant zero, the compiler selects on packed 16-bit values, at twice the cost.
            weights = tl.where(keep_mask, weights, 0.0 * correction[:, None])
        out = _multiply_tiles(weights, v, out * correction[:, None])
        row_max = new_row_max

    row_sum = tl.where(row_sum > 0, row_sum, 1.0)
    out *= (65536 / (65536 - DROPOUT_THRESHOLD) / row_sum)[:, None]
    _store_tile(
        Out + query_head * HEAD_SIZE, queries, query_count, out, HEADS * HEAD_SIZE, HEAD_SIZE
    )
    statistics_offsets = _get_statistics_offset(query_start, query_count, HEADS) + queries
    tl.store(
        LogSumExp + statistics_offsets,
        tl.where(queries < query_count, row_max + tl.log2(row_sum), float("inf")),
    )


@triton.jit(do_not_specialize=["Seed"])
def compute_query_gradients(
    Q, K, V, Bias, GradOut, LogSumExp, Deltas, Out, GradQ, GradBias, CuSeqlensQ, CuSeqlensK, Seed,
    max_distance,
    SCALE: tl.constexpr, DROPOUT_THRESHOLD: tl.constexpr, WINDOW_LEFT: tl.constexpr,
    WINDOW_RIGHT: tl.constexpr, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Write `GradQ`, `GradBias` and `Deltas`, each query's sum of `Out * GradOut`."""
    tile_start = tl.program_id(0) * TILE
    head = tl.program_id(1)
    query_start, query_count = _load_segment_bounds(CuSeqlensQ)
    if tile_start >= query_count:
        return
    key_start, key_count = _load_segment_bounds(CuSeqlensK)
    query_head = query_start * HEADS + head
    key_head = key_start * HEADS + head
    queries = tile_start + tl.arange(0, TILE)
    q = _load_tile(
        Q + query_head * Q_STRIDE, queries, query_count, HEADS * Q_STRIDE, HEAD_SIZE, PADDED_SIZE
    )
    out = _load_tile(
        Out + query_head * HEAD_SIZE, queries, query_count, HEADS * HEAD_SIZE, HEAD_SIZE,
        PADDED_SIZE,
    )  # fmt: skip
    grad_out = _load_tile(
        GradOut + query_head * HEAD_SIZE, queries, query_count, HEADS * HEAD_SIZE, HEAD_SIZE,
        PADDED_SIZE,
    )  # fmt: skip
    statistics_offsets = _get_statistics_offset(query_start, query_count, HEADS) + queries
    log_sum_exp = tl.load(LogSumExp + statistics_offsets)
    # The dropout scale is factored out here, and applied once after the loop.
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    delta *= 1 - DROPOUT_THRESHOLD / 65536
    tl.store(Deltas + statistics_offsets, delta)
    dropout_key = _derive_head_dropout_key(Seed, DROPOUT_THRESHOLD)

    grad_q = tl.zeros([TILE, PADDED_SIZE], tl.float32)
    start, stop = _get_window_range(tile_start, key_count, TILE, WINDOW_LEFT, WINDOW_RIGHT)
    for inner_start in range(start, stop, TILE):
        keys = inner_start + tl.arange(0, TILE)
        k = _load_tile(
            K + key_head * K_STRIDE, keys, key_count, HEADS * K_STRIDE, HEAD_SIZE, PADDED_SIZE
        )
        v = _load_tile(
            V + key_head * K_STRIDE, keys, key_count, HEADS * K_STRIDE, HEAD_SIZE, PADDED_SIZE
        )
        scores = _compute_scores(
            q, k, queries[:, None], keys[None, :], Bias, max_distance, SCALE, WINDOW_LEFT,
            WINDOW_RIGHT,
        )  # fmt: skip
        grad_weights = _multiply_tiles(grad_out, tl.trans(v))
        # Out-of-range keys are loaded as zeros and contribute nothing if their weights are finite.
        weights = tl.exp2(tl.minimum(scores * (SCALE * LOG2_E) - log_sum_exp[:, None], 0.0))
        if DROPOUT_THRESHOLD > 0:
            keep_mask = is_kept(dropout_key, queries[:, None], keys[None, :], DROPOUT_THRESHOLD)
            grad_weights = tl.where(keep_mask, grad_weights, 0.0)
        grad_scores = weights * (grad_weights - delta[:, None])
        grad_q = _multiply_tiles(grad_scores, k, grad_q)
        if GradBias is not None:
            keep_scale = tl.where(
                keys[None, :] < key_count, 65536 / (65536 - DROPOUT_THRESHOLD), 0.0
            )
            _accumulate_bias_gradient(
                GradBias, max_distance, inner_start - tile_start, grad_scores * keep_scale
            )

    grad_q *= SCALE * 65536 / (65536 - DROPOUT_THRESHOLD)
    _store_tile(
        GradQ + query_head * Q_STRIDE, queries, query_count, grad_q, HEADS * Q_STRIDE, HEAD_SIZE
    )


@triton.jit(do_not_specialize=["Seed"])
def compute_key_value_gradients(
    Q, K, V, Bias, GradOut, LogSumExp, Deltas, GradK, GradV, CuSeqlensQ, CuSeqlensK, Seed,
    max_distance,
    SCALE: tl.constexpr, DROPOUT_THRESHOLD: tl.constexpr, WINDOW_LEFT: tl.constexpr,
    WINDOW_RIGHT: tl.constexpr, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Write `GradK` and `GradV` for one tile of keys. The scores here are [keys, queries]."""
    tile_start = tl.program_id(0) * TILE
    head = tl.program_id(1)
    key_start, key_count = _load_segment_bounds(CuSeqlensK)
    if tile_start >= key_count:
        return
    query_start, query_count = _load_segment_bounds(CuSeqlensQ)
    query_head = query_start * HEADS + head
    key_head = key_start * HEADS + head
    keys = tile_start + tl.arange(0, TILE)
    k = _load_tile(
        K + key_head * K_STRIDE, keys, key_count, HEADS * K_STRIDE, HEAD_SIZE, PADDED_SIZE
    )
    v = _load_tile(
        V + key_head * K_STRIDE, keys, key_count, HEADS * K_STRIDE, HEAD_SIZE, PADDED_SIZE
    )
    dropout_key = _derive_head_dropout_key(Seed, DROPOUT_THRESHOLD)

    grad_k = tl.zeros([TILE, PADDED_SIZE], tl.float32)
    grad_v = tl.zeros([TILE, PADDED_SIZE], tl.float32)
    start, stop = _get_window_range(tile_start, query_count, TILE, WINDOW_RIGHT, WINDOW_LEFT)
    for inner_start in range(start, stop, TILE):
        queries = tl.multiple_of(inner_start, TILE) + tl.arange(0, TILE)
        q = _load_tile(
            Q + query_head * Q_STRIDE, queries, query_count, HEADS * Q_STRIDE, HEAD_SIZE,
            PADDED_SIZE,
        )  # fmt: skip
        grad_out = _load_tile(
            GradOut + query_head * HEAD_SIZE, queries, query_count, HEADS * HEAD_SIZE, HEAD_SIZE,
            PADDED_SIZE,
        )  # fmt: skip
        statistics_offsets = _get_statistics_offset(query_start, query_count, HEADS) + queries
        log_sum_exp = tl.load(LogSumExp + statistics_offsets)
        delta = tl.load(Deltas + statistics_offsets)
        scores = _compute_scores(
            k, q, queries[None, :], keys[:, None], Bias, max_distance, SCALE, WINDOW_LEFT,
            WINDOW_RIGHT,
        )  # fmt: skip
        grad_weights = _multiply_tiles(v, tl.trans(grad_out))
        weights = tl.exp2(scores * (SCALE * LOG2_E) - log_sum_exp[None, :])
        kept_weights = weights
        if DROPOUT_THRESHOLD > 0:
            keep_mask = is_kept(dropout_key, queries[None, :], keys[:, None], DROPOUT_THRESHOLD)
            kept_weights = tl.where(keep_mask, weights, 0.0)
        grad_v = _multiply_tiles(kept_weights, grad_out, grad_v)
        grad_k = _multiply_tiles(kept_weights * grad_weights - weights * delta[None, :], q, grad_k)

    grad_k *= SCALE * 65536 / (65536 - DROPOUT_THRESHOLD)
    grad_v *= 65536 / (65536 - DROPOUT_THRESHOLD)
    _store_tile(GradK + key_head * K_STRIDE, keys, key_count, grad_k, HEADS * K_STRIDE, HEAD_SIZE)
    _store_tile(GradV + key_head * K_STRIDE, keys, key_count, grad_v, HEADS * K_STRIDE, HEAD_SIZE)
