# Negative sampling's inner loop. backends/reference/sampling.py says what it does.

def distinct_draws(uniforms, thresholds, choices, avoided, sample):
    cdef Call call = Call()
    cdef const double *uniform = <double *>call.dense(uniforms, READ, b"d", 8, (ANY, ANY))
    cdef int64_t rows = call.shape[0], tries = call.shape[1]
    cdef const double *threshold = <double *>call.dense(thresholds, READ, b"d", 8, (ANY,))
    cdef int64_t slots = call.shape[0]
    cdef const int64_t *choice = <int64_t *>call.dense(choices, READ, b"lq", 8, (2 * slots,))
    cdef const int64_t *target = <int64_t *>call.dense(avoided, READ, b"lq", 8, (rows,))
    cdef int32_t *out = <int32_t *>call.dense(sample, WRITE, b"il", 4, (rows, ANY))
    cdef int64_t wanted = call.shape[1]

    cdef int64_t row, i, slot, word, bucket, found, room = 4
    cdef double scaled
    cdef bint is_full = True
    while room < 4 * wanted:
        room *= 2
    cdef int64_t *taken = <int64_t *>PyMem_Malloc(room * sizeof(int64_t))  # a hash set of a row's words; -1 is empty
    if not taken:
        raise MemoryError("cannot allocate a kernel's scratch memory")
    try:
        for row in range(rows):
            memset(taken, -1, room * sizeof(int64_t))
            memset(out + row * wanted, -1, wanted * sizeof(int32_t))
            found = 0
            for i in range(tries):
                if found == wanted:
                    break
                scaled = uniform[row * tries + i] * slots
                if not 0 <= scaled < slots:
                    raise ValueError("a kernel got a random number outside [0, 1), or an empty alias table")
                slot = <int64_t>scaled
                word = choice[2 * slot + (scaled - slot >= threshold[slot])]
                bucket = (<uint64_t>word * 2654435761u >> 16) & (room - 1)  # frequent words have neighbouring ids
                while taken[bucket] != word and taken[bucket] != -1:
                    bucket = (bucket + 1) & (room - 1)
                if taken[bucket] != word and word != target[row]:
                    taken[bucket] = word
                    out[row * wanted + found] = <int32_t>word
                    found += 1
            is_full &= found == wanted
    finally:
        PyMem_Free(taken)
    return is_full
