cdef const int64_t *sequence_offsets(Call call, array, int64_t count, int64_t total) except NULL:
    cdef const int64_t *values = call.integers(array, (count,), 0, total + 1)
    count = call.shape[0]
    cdef bint valid = count > 1 and values[0] == 0 and values[count - 1] == total
    for i in range(1, count):
        valid = valid and values[i - 1] <= values[i]
    if not valid:
        raise ValueError(f"offsets must rise from 0 to {total}")
    return values


cdef int check_groups(int64_t heads, int64_t key_heads) except -1:
    if key_heads != heads and (not 0 < key_heads < heads or heads % key_heads):
        raise ValueError(f"a kernel got {key_heads} key heads, which do not divide {heads} query heads")
    return 0


cdef int64_t longest_sequence(const int64_t *offsets, int64_t sequences) noexcept:
    cdef int64_t longest = 0
    for s in range(sequences):
        longest = max(longest, offsets[s + 1] - offsets[s])
    return longest


cdef fs_distance_bias describe_distance_bias(Call call, table, int64_t heads, int64_t longest) except *:
    cdef fs_rows terms = call.rows(table, READ, (heads, ANY))
    cdef int64_t columns = call.shape[1]
    if columns % 2 == 0 or columns < 2 * longest - 1:
        raise ValueError(f"a kernel got a distance bias of {columns} columns, not 2 L - 1 with L >= {longest}")
    return fs_distance_bias(terms, (columns + 1) // 2)


cdef fs_attention describe_attention(Call call, problem, saved, Access access) except *:
    cdef fs_attention a
    cdef Py_buffer *mask
    memset(&a, 0, sizeof(a))
    a.batch, a.heads, a.queries, a.key_width = problem.q.shape
    a.key_heads, a.keys, a.value_width = problem.v.shape[1:]
    check_groups(a.heads, a.key_heads)
    a.q = call.heads(problem.q, READ, (a.batch, a.heads, a.queries, a.key_width))
    a.k = call.heads(problem.k, READ, (a.batch, a.key_heads, a.keys, a.key_width))
    a.v = call.heads(problem.v, READ, (a.batch, a.key_heads, a.keys, a.value_width))
    if problem.bias is not None:
        a.bias = call.heads(problem.bias, READ, (a.batch, a.heads, a.queries, a.keys))
    if problem.mask is not None:
        mask = call.take(problem.mask, READ, b"?", 1, (a.batch, a.heads, a.queries, a.keys))
        a.mask = fs_mask(<uint8_t *>mask.buf, stride(mask, 0), stride(mask, 1), stride(mask, 2), stride(mask, 3))
    a.query_offsets = sequence_offsets(call, problem.query_offsets, ANY, a.queries)
    a.sequences = call.shape[0] - 1
    a.key_offsets = sequence_offsets(call, problem.key_offsets, a.sequences + 1, a.keys)
    if problem.distance_bias is not None:
        longest = max(longest_sequence(a.query_offsets, a.sequences), longest_sequence(a.key_offsets, a.sequences))
        a.distance_bias = describe_distance_bias(call, problem.distance_bias, a.heads, longest)
    a.scale, a.causal, a.dropout = problem.scale, problem.causal, describe_dropout(problem.dropout)
    if problem.window is not None:
        if problem.window < 1:
            raise ValueError(f"a kernel got a window of {problem.window}")
        a.window = min(problem.window, a.queries + a.keys)
    a.saved = call.floats(saved, access, (a.batch, a.heads, a.queries, ANY))
    a.saved_width = call.shape[3]
    if a.saved_width < a.value_width + FS_ATTENTION_STATS:
        raise ValueError(f"a kernel got room to save only {a.saved_width} floats per query, which is too little")
    return a


def attention_forward(problem, saved, out):
    cdef Call call = Call()
    cdef fs_attention a = describe_attention(call, problem, saved, WRITE)
    cdef fs_heads target = call.heads(out, WRITE, (a.batch, a.heads, a.queries, a.value_width))
    with nogil:
        status = fs_attention_forward(&a, target)
    check(status)


def attention_backward(problem, saved, dout, dq, dk, dv, dbias, ddistance_bias):
    cdef Call call = Call()
    cdef fs_attention a = describe_attention(call, problem, saved, READ)
    cdef fs_attention_grads g
    g.dout = call.heads(dout, READ, (a.batch, a.heads, a.queries, a.value_width))
    g.dq = call.heads(dq, WRITE, (a.batch, a.heads, a.queries, a.key_width))
    g.dk = call.heads(dk, WRITE, (a.batch, a.key_heads, a.keys, a.key_width))
    g.dv = call.heads(dv, WRITE, (a.batch, a.key_heads, a.keys, a.value_width))
    g.dbias.data = NULL
    if dbias is not None:
        g.dbias = call.heads(dbias, WRITE, (a.batch, a.heads, a.queries, a.keys))
    if ddistance_bias is not None and problem.distance_bias is None:
        raise ValueError("a kernel was asked for the gradient of a distance bias that it was not given")
    g.ddistance_bias = call.optional_rows(ddistance_bias, WRITE, (a.heads, 2 * a.distance_bias.reach - 1))
    with nogil:
        status = fs_attention_backward(&a, &g)
    check(status)


def attention_weights(problem, saved, weights):
    cdef Call call = Call()
    cdef fs_attention a = describe_attention(call, problem, saved, READ)
    cdef fs_heads target = call.heads(weights, WRITE, (a.batch, a.heads, a.queries, a.keys))
    with nogil:
        status = fs_attention_weights(&a, target)
    check(status)


cdef fs_kv_cache describe_cache(Call call, cache, Access access) except *:
    """A cache of uint32 holds pairs of bfloat16. This leaves the number of slots in call.shape[1]."""
    cdef bint bfloat16 = cache.dtype.kind == "u"
    cdef float *data = <float *>call.dense(cache, access, b"IL" if bfloat16 else b"f", 4, (ANY, ANY, ANY))
    cdef int64_t heads = call.shape[0], slots = call.shape[1], words = call.shape[2]
    if heads % 2:
        raise ValueError(f"a kernel got a cache of {heads} heads, which are not keys and as many values")
    return fs_kv_cache(data, slots * words, words, heads // 2, 2 * words if bfloat16 else words, bfloat16)


cdef class CacheStore(Repeatable):
    cdef fs_kv_cache cache
    cdef const int64_t *slots
    cdef fs_rows kv
    cdef int64_t count

    cdef fs_status kernel(self) noexcept nogil:
        fs_store_in_cache(&self.cache, self.slots, self.kv, self.count)
        return FS_OK


def store_in_cache(cache, slots, kv):
    cdef CacheStore call = CacheStore.__new__(CacheStore)
    call.cache = describe_cache(call, cache, WRITE)
    call.slots = call.integers(slots, (ANY,), 0, call.shape[1])
    call.count = call.shape[0]
    call.kv = call.rows(kv, READ, (call.count, 2 * call.cache.key_heads * call.cache.width))
    call.run_and_note()


def read_from_cache(cache, slots, kv):
    cdef Call call = Call()
    cdef fs_kv_cache source = describe_cache(call, cache, READ)
    cdef const int64_t *chosen = call.integers(slots, (ANY,), 0, call.shape[1])
    cdef int64_t count = call.shape[0]
    cdef fs_rows target = call.rows(kv, WRITE, (count, 2 * source.key_heads * source.width))
    with nogil:
        fs_read_from_cache(&source, chosen, target, count)


cdef class CachedAttention(Repeatable):
    cdef fs_cached_attention attention
    cdef fs_rows out

    cdef fs_status kernel(self) noexcept nogil:
        return fs_attend_to_cache(&self.attention, self.out)


def attend_to_cache(q, cache, slots, int64_t heads, float scale, distance_bias, out):
    cdef CachedAttention call = CachedAttention.__new__(CachedAttention)
    cdef fs_cached_attention *a = &call.attention
    a.cache = describe_cache(call, cache, READ)
    a.slots = call.integers(slots, (ANY, ANY), -1, call.shape[1])
    a.rows, a.steps, a.heads, a.scale = call.shape[0], call.shape[1], heads, scale
    if heads < 1:
        raise ValueError(f"a kernel got {heads} heads")
    check_groups(heads, a.cache.key_heads)
    a.q = call.rows(q, READ, (a.rows, heads * a.cache.width))
    a.distance_bias = fs_distance_bias(fs_rows(NULL, 0), 0)
    if distance_bias is not None:
        a.distance_bias = describe_distance_bias(call, distance_bias, heads, a.steps)
    call.out = call.rows(out, WRITE, (a.rows, heads * a.cache.width))
    call.run_and_note()
