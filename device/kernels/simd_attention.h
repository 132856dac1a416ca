// Attention's kernels for any vector width; see scalar.c for what they compute.

enum { CHAINS = 4 }; // independent sums, so that a multiply-add need not wait for the one before

static TARGET void to_halves(const float *x, int count, uint16_t *out) {
    for (int i = 0; i < count; i += LANES) store_halves(out + i, load_floats(x + i));
}

// Keys are stored transposed, a cell to a lane, so no sum has to cross lanes.
static TARGET void score_keys(const float *query, const uint16_t *keys, int tiles, int head_dim, float *scores) {
    for (int tile = 0; tile < tiles; tile++, keys += head_dim * KEY_TILE, scores += KEY_TILE)
        for (int lane = 0; lane < KEY_TILE; lane += LANES) {
            Floats sums[CHAINS] = {0};
            for (int d = 0; d < head_dim; d += CHAINS) {
                UNROLL for (int c = 0; c < CHAINS; c++) {
                    Floats key = load_halves(keys + (d + c) * KEY_TILE + lane, LANES);
                    sums[c] = multiply_add(key, broadcast(query[d + c]), sums[c]);
                }
            }
            store_floats(scores + lane, (sums[0] + sums[1]) + (sums[2] + sums[3]));
        }
}

INLINE void mix_vectors(int V, const float *shares, const int32_t *cells, int count, const uint16_t *values,
                        int head_dim, float *out) {
    Floats sums[CHAINS] = {0};
    for (int i = 0; i < count; i++) {
        const uint16_t *value = values + (size_t)cells[i] * head_dim;
        UNROLL for (int v = 0; v < V; v++) {
            sums[v] = multiply_add(load_halves(value + v * LANES, LANES), broadcast(shares[i]), sums[v]);
        }
    }
    UNROLL for (int v = 0; v < V; v++) store_floats(out + v * LANES, sums[v]);
}

static TARGET void mix_values(const float *shares, const int32_t *cells, int count, const uint16_t *values,
                              int head_dim, float *out) {
    int d = 0;
    for (; d + CHAINS * LANES <= head_dim; d += CHAINS * LANES)
        mix_vectors(CHAINS, shares, cells, count, values + d, head_dim, out + d);
    for (; d < head_dim; d += LANES) mix_vectors(1, shares, cells, count, values + d, head_dim, out + d);
}
