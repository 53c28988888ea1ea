// A bag is `size` rows of an embedding matrix W (V, width). An id outside the matrix is skipped.

// Copies the ids in [low, end), adding `end` to negative ones. All others become -1, and the first of those that is not
// `ignored` is reported in fault = (site, id).
KERNEL vet_ids(i64 count, const i64 *ids, i64 low, i64 end, int ignoring, i64 ignored, i64 site, i64 *fault, i64 *out) {
    FOR_EACH(i, count) {
        const i64 id = ids[i];
        const bool skipped = ignoring && id == ignored, valid = id >= low && id < end;
        out[i] = skipped || !valid ? -1 : id < 0 ? id + end : id;
        if (!skipped && !valid && atomicCAS((u64 *)fault, 0ull, (u64)site) == 0) fault[1] = id;
    }
}

// Null weights mean all ones, here and below.
KERNEL bag_sums(i64 count, i64 size, i64 width, i64 V, const float *W, const i64 *ids, const float *weights,
                float *out) {
    FOR_EACH(i, count) {
        float sum = 0;
        for (i64 k = i / width * size, end = k + size; k < end; k++)
            if (ids[k] >= 0 && ids[k] < V) sum += (weights ? weights[k] : 1.0f) * W[ids[k] * width + i % width];
        out[i] = sum;
    }
}

// There is one row for each id.
KERNEL bag_dots(i64 rows, i64 width, i64 size, i64 V, const float *W, const i64 *ids, const float *x, float *dots) {
    FOR_ROWS(k, rows) {
        float sum = 0;
        if (ids[k] >= 0 && ids[k] < V) FOR_COLUMNS(j, width) sum += W[ids[k] * width + j] * x[k / size * width + j];
        sum = block_sum(sum);
        if (threadIdx.x == 0) dots[k] = sum;
    }
}

// There is one element for each id and column.
KERNEL bag_scatter(i64 count, i64 size, i64 width, i64 V, float *W, const i64 *ids, const float *weights,
                   const float *x) {
    FOR_EACH(i, count) {
        const i64 k = i / width, j = i % width;
        if (ids[k] >= 0 && ids[k] < V)
            atomicAdd(&W[ids[k] * width + j], (weights ? weights[k] : 1.0f) * x[k / size * width + j]);
    }
}

// Overwrites the dot products with their gradient.
KERNEL sampled_loss(i64 count, i64 size, i64 positives, float *dots, double *losses) {
    FOR_EACH(i, count) {
        const float sign = i % size < positives ? -1.0f : 1.0f, wrong_logit = sign * dots[i];
        losses[i] = (wrong_logit < 0 ? 0 : wrong_logit) + log1pf(expf(-fabsf(wrong_logit)));
        dots[i] = sign * logistic(wrong_logit);
    }
}
