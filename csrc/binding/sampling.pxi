# Negative sampling's inner loop. backends/reference/sampling.py says what it does.

def distinct_draws(points, shares, choices, avoided, sample):
    cdef Call call = Call()
    cdef const double *point = <double *>call.dense(points, READ, b"d", 8, (ANY, ANY))
    cdef int64_t rows = call.shape[0], tries = call.shape[1]
    cdef const double *share = <double *>call.dense(shares, READ, b"d", 8, (ANY,))
    cdef int64_t slots = call.shape[0]
    cdef const int64_t *choice = <int64_t *>call.dense(choices, READ, b"lq", 8, (2 * slots,))
    cdef const int64_t *target = <int64_t *>call.dense(avoided, READ, b"lq", 8, (rows,))
    cdef int32_t *out = <int32_t *>call.dense(sample, WRITE, b"il", 4, (rows, ANY))
    cdef int64_t wanted = call.shape[1]

    cdef int64_t row, i, slot, word, place, found, room = 4
    cdef double spot
    cdef bint is_full = True
    while room < 4 * wanted:
        room *= 2
    cdef int64_t *taken = <int64_t *>PyMem_Malloc(room * sizeof(int64_t))  # a row's words, hashed; -1 is a free place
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
                spot = point[row * tries + i] * slots
                if not 0 <= spot < slots:
                    raise ValueError("a kernel got a point outside its table")
                slot = <int64_t>spot
                word = choice[2 * slot + (spot - slot >= share[slot])]
                place = (<uint64_t>word * 2654435761u >> 16) & (room - 1)  # frequent words have neighbouring ids
                while taken[place] != word and taken[place] != -1:
                    place = (place + 1) & (room - 1)
                if taken[place] != word and word != target[row]:
                    taken[place] = word
                    out[row * wanted + found] = <int32_t>word
                    found += 1
            is_full &= found == wanted
    finally:
        PyMem_Free(taken)
    return is_full
