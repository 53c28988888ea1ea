cdef const int64_t *sequence_offsets(Call call, array, int64_t count, int64_t total) except NULL:
    cdef const int64_t *values = call.integers(array, (count,), 0, total + 1)
    count = call.shape[0]
    cdef bint valid = count > 1 and values[0] == 0 and values[count - 1] == total
    for i in range(1, count):
        valid = valid and values[i - 1] <= values[i]
    if not valid:
        raise ValueError(f"offsets must rise from 0 to {total}")
    return values


cdef fs_attention describe_attention(Call call, problem, saved, Access access) except *:
    cdef fs_attention a
    cdef Py_buffer *mask
    memset(&a, 0, sizeof(a))
    a.batch, a.heads, a.queries, a.key_width = problem.q.shape
    a.keys, a.value_width = problem.v.shape[2:]
    a.q = call.heads(problem.q, READ, (a.batch, a.heads, a.queries, a.key_width))
    a.k = call.heads(problem.k, READ, (a.batch, a.heads, a.keys, a.key_width))
    a.v = call.heads(problem.v, READ, (a.batch, a.heads, a.keys, a.value_width))
    if problem.bias is not None:
        a.bias = call.heads(problem.bias, READ, (a.batch, a.heads, a.queries, a.keys))
    if problem.mask is not None:
        mask = call.take(problem.mask, READ, b"?", 1, (a.batch, a.heads, a.queries, a.keys))
        a.mask = fs_mask(<uint8_t *>mask.buf, stride(mask, 0), stride(mask, 1), stride(mask, 2), stride(mask, 3))
    a.query_offsets = sequence_offsets(call, problem.query_offsets, ANY, a.queries)
    a.sequences = call.shape[0] - 1
    a.key_offsets = sequence_offsets(call, problem.key_offsets, a.sequences + 1, a.keys)
    a.scale, a.causal, a.dropout = problem.scale, problem.causal, describe_dropout(problem.dropout)
    a.saved = call.floats(saved, access, (a.batch, a.heads, a.queries, ANY))
    a.saved_width = call.shape[3]
    if a.saved_width < a.value_width + FS_ATTENTION_STATS:
        raise ValueError(f"a kernel got room to save {a.saved_width} floats a query, which is too little")
    return a


def attention_forward(problem, saved, out):
    cdef Call call = Call()
    cdef fs_attention a = describe_attention(call, problem, saved, WRITE)
    cdef fs_heads target = call.heads(out, WRITE, (a.batch, a.heads, a.queries, a.value_width))
    with nogil:
        status = fs_attention_forward(&a, target)
    check(status)


def attention_backward(problem, saved, dout, dq, dk, dv, dbias):
    cdef Call call = Call()
    cdef fs_attention a = describe_attention(call, problem, saved, READ)
    cdef fs_attention_grads g
    g.dout = call.heads(dout, READ, (a.batch, a.heads, a.queries, a.value_width))
    g.dq = call.heads(dq, WRITE, (a.batch, a.heads, a.queries, a.key_width))
    g.dk = call.heads(dk, WRITE, (a.batch, a.heads, a.keys, a.key_width))
    g.dv = call.heads(dv, WRITE, (a.batch, a.heads, a.keys, a.value_width))
    g.dbias.data = NULL
    if dbias is not None:
        g.dbias = call.heads(dbias, WRITE, (a.batch, a.heads, a.queries, a.keys))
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


def attend_to_cache(q, table, places, int64_t heads, float scale, out):
    cdef Call call = Call()
    cdef fs_cached_attention a
    a.q = call.rows(q, READ, (ANY, ANY))
    if heads < 1 or call.shape[1] % heads:
        raise ValueError(f"a kernel got width {call.shape[1]}, which {heads} heads do not divide")
    a.rows, a.heads, a.width, a.scale = call.shape[0], heads, call.shape[1] // heads, scale
    a.table = call.rows(table, READ, (ANY, 2 * heads * a.width))
    a.places = call.integers(places, (a.rows, ANY), -1, call.shape[0])
    a.steps = call.shape[1]
    cdef fs_rows target = call.rows(out, WRITE, (a.rows, heads * a.width))
    with nogil:
        status = fs_attend_to_cache(&a, target)
    check(status)
