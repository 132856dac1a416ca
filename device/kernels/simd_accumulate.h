// `accumulate` for any vector width; see scalar.c for what it computes.
//
// Down rows are added up, not multiplied with an input, and every row has its own scales, so the sum cannot be taken
// in integers. A lane's scale is folded into the row's weight, and each code then costs one multiply-add. Sums stay in
// registers for a pass over several rows: few for one token, so that memory is read nearly in order, and all of them
// for several tokens. Either way each sum meets the rows in the same order.

enum { PASS_ROWS = 8, MAX_FIELDS = 8 };

typedef struct {
    Rows rows;
    int first, end;       // the rows of this pass
    const float *weights; // [T][stride]
    size_t stride;
    float *carried; // [T][padded width]: the sums between passes
    double *totals; // [T][padded width]
} Pass;

INLINE Floats resume_sum(const Pass *pass, size_t at) {
    return pass->first ? load_floats(pass->carried + at) : broadcast(0);
}

INLINE void suspend_sum(const Pass *pass, size_t at, Floats sum) {
    if (pass->end < pass->rows.count) {
        store_floats(pass->carried + at, sum);
        return;
    }
    typedef double Doubles __attribute__((vector_size(8 * LANES), aligned(8)));
    *(Doubles *)(pass->totals + at) += (__builtin_convertvector(sum, Doubles) + GRID) - GRID;
}

// Sum F codes, from `field` on, of one word of `lanes` blocks.
INLINE void accumulate_fields(const Pass *pass, Format format, int T, int F, int field, int group, int blocks, int word,
                              int lane, int lanes) {
    const int width = pass->rows.width, fours = 8 / (int)format;
    const size_t codes_at = code_bytes(format, group * GROUP) + 4 * (word * blocks + lane);
    const size_t scales_at = code_bytes(format, width) + 2 * (group * GROUP_BLOCKS + lane);
    size_t at[MAX_FIELDS];
    Floats sums[MAX_TOKEN_TILE][MAX_FIELDS];
    UNROLL for (int f = 0; f < F; f++) {
        int element = 4 * (word * fours + (field + f) % fours) + (field + f) / fours;
        at[f] = (size_t)group * GROUP + element * GROUP_BLOCKS + lane;
        UNROLL for (int t = 0; t < T; t++) sums[t][f] = resume_sum(pass, t * padded_width(width) + at[f]);
    }
    for (int row = pass->first; row < pass->end; row++) {
        const uint8_t *start = pass->rows.start[row];
        if (T == 1 && row + PASS_ROWS < pass->rows.count) {
            __builtin_prefetch(pass->rows.start[row + PASS_ROWS] + codes_at);
            __builtin_prefetch(pass->rows.start[row + PASS_ROWS] + scales_at);
        }
        Words words = load_words(start + codes_at, lanes);
        Floats scales = load_halves(start + scales_at, lanes), weights[MAX_TOKEN_TILE];
        UNROLL for (int t = 0; t < T; t++) weights[t] = scales * pass->weights[t * pass->stride + row];
        UNROLL for (int f = 0; f < F; f++) {
            Floats levels = level(format, words, field + f);
            UNROLL for (int t = 0; t < T; t++) sums[t][f] = multiply_add(levels, weights[t], sums[t][f]);
        }
    }
    UNROLL for (int f = 0; f < F; f++) {
        UNROLL for (int t = 0; t < T; t++) suspend_sum(pass, t * padded_width(width) + at[f], sums[t][f]);
    }
}

INLINE void accumulate_blocks(const Pass *pass, Format format, int T, int group, int blocks, int lane, int lanes) {
    const int fields = 32 / (int)format, F = T * fields <= ACCUMULATORS ? fields : fields / 2;
    for (int word = 0; word < (int)format; word++) {
        accumulate_fields(pass, format, T, F, 0, group, blocks, word, lane, lanes);
        if (F < fields) accumulate_fields(pass, format, T, F, F, group, blocks, word, lane, lanes);
    }
}

INLINE void accumulate_halves(const Pass *pass, int T) {
    const size_t padded = padded_width(pass->rows.width);
    for (int i = 0; i < pass->rows.width; i += LANES) {
        Floats sums[MAX_TOKEN_TILE];
        UNROLL for (int t = 0; t < T; t++) sums[t] = resume_sum(pass, t * padded + i);
        for (int row = pass->first; row < pass->end; row++) {
            Floats halves = load_halves(pass->rows.start[row] + 2 * i, LANES);
            UNROLL for (int t = 0; t < T; t++) {
                sums[t] = multiply_add(halves, broadcast(pass->weights[t * pass->stride + row]), sums[t]);
            }
        }
        UNROLL for (int t = 0; t < T; t++) suspend_sum(pass, t * padded + i, sums[t]);
    }
}

INLINE void accumulate_tokens(Pass pass, Format format, int T, int token) {
    const int width = pass.rows.width, whole = width / GROUP, rest = width % GROUP / BLOCK;
    const int step = T == 1 || format == F16 ? PASS_ROWS : pass.rows.count;
    pass.weights += token * pass.stride;
    pass.totals += token * padded_width(width);
    for (pass.first = 0; pass.first < pass.rows.count; pass.first = pass.end) {
        pass.end = pass.first + step < pass.rows.count ? pass.first + step : pass.rows.count;
        if (format == F16) {
            accumulate_halves(&pass, T);
            continue;
        }
        for (int group = 0; group < whole; group++)
            for (int lane = 0; lane < GROUP_BLOCKS; lane += LANES)
                accumulate_blocks(&pass, format, T, group, GROUP_BLOCKS, lane, LANES);
        for (int lane = 0; lane < rest; lane += LANES)
            accumulate_blocks(&pass, format, T, whole, rest, lane, rest - lane < LANES ? rest - lane : LANES);
    }
}

INLINE void accumulate_as(Format format, Pass pass, int tokens) {
    // Single tokens go first: their passes prefetch, and leave the rows in the CPU's cache for the others.
    int token = 0;
    for (; token < tokens % MAX_TOKEN_TILE; token++) accumulate_tokens(pass, format, 1, token);
    for (; token < tokens; token += MAX_TOKEN_TILE) accumulate_tokens(pass, format, MAX_TOKEN_TILE, token);
}

static TARGET void accumulate(Rows rows, const float *weights, size_t stride, int tokens, float *scratch,
                              double *totals) {
    Pass pass = {.rows = rows, .weights = weights, .stride = stride, .carried = scratch, .totals = totals};
    if (rows.format == Q4) accumulate_as(Q4, pass, tokens);
    if (rows.format == Q8) accumulate_as(Q8, pass, tokens);
    if (rows.format == F16) accumulate_as(F16, pass, tokens);
}
