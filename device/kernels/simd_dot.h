// `dot` for any vector width; see scalar.c for what it computes.
//
// Work goes in tiles of R rows by T tokens whose sums stay in registers. One token is bound by memory, so its tile
// takes four distant rows, which keeps more reads in flight. Several tokens are bound by arithmetic, so their tile
// unpacks each code once for all of them. R, T and the format are constants once inlined.

enum { MAX_ROWS = 4 };

typedef struct {
    const uint8_t *rows[MAX_ROWS], *next[MAX_ROWS]; // `next` are the rows to prefetch
    Floats totals[MAX_ROWS][DOT_TOKENS];
} DotTile;

// Add `lanes` blocks, from lane `lane` of group `group`, which has `blocks` blocks.
INLINE void dot_blocks(DotTile *tile, Format format, int R, int T, const InputGroup *inputs, int width, int group,
                       int blocks, int lane, int lanes) {
    const int bits = (int)format, fours = 8 / bits, groups = group_count(width);
    const size_t codes_at = code_bytes(format, group * GROUP) + 4 * lane;
    const size_t scales_at = code_bytes(format, width) + 2 * (group * GROUP_BLOCKS + lane);
    Ints sums[MAX_ROWS][DOT_TOKENS] = {0};
    UNROLL for (int word = 0; word < bits; word++) {
        size_t at = codes_at + 4 * word * blocks;
        UNROLL for (int r = 0; r < R; r++) {
            Words words = load_words(tile->rows[r] + at, lanes);
            if (lane == 0) __builtin_prefetch(tile->next[r] + at);
            UNROLL for (int four = 0; four < fours; four++) {
                Words codes = (words >> (bits * four)) & (0x01010101u * ((1u << bits) - 1));
                UNROLL for (int t = 0; t < T; t++) {
                    Words x = load_words(inputs[t * groups + group].codes[word * fours + four][lane], LANES);
                    sums[r][t] = dot_fours(format, sums[r][t], codes, x);
                }
            }
        }
    }
    UNROLL for (int r = 0; r < R; r++) {
        Floats scales = load_halves(tile->rows[r] + scales_at, lanes);
        if (lane == 0) __builtin_prefetch(tile->next[r] + scales_at);
        UNROLL for (int t = 0; t < T; t++) {
            const InputGroup *x = &inputs[t * groups + group];
            Floats correction = load_floats(x->sums + lane) * -pending_zero(format);
            Floats block = multiply_add(finish_sums(format, sums[r][t]), load_floats(x->scales + lane), correction);
            tile->totals[r][t] = multiply_add(block, scales, tile->totals[r][t]);
        }
    }
}

INLINE void dot_tile(DotTile *tile, Format format, int R, int T, const Inputs *inputs, int token) {
    const int width = inputs->width;
    if (format == F16) {
        const float *x = inputs->values + (size_t)token * width;
        for (int i = 0; i < width; i += LANES) {
            UNROLL for (int r = 0; r < R; r++) {
                Floats weights = load_halves(tile->rows[r] + 2 * i, LANES);
                UNROLL for (int t = 0; t < T; t++) {
                    tile->totals[r][t] = multiply_add(weights, load_floats(x + t * width + i), tile->totals[r][t]);
                }
            }
        }
        return;
    }
    const InputGroup *x = inputs->groups + token * group_count(width);
    const int whole = width / GROUP, rest = width % GROUP / BLOCK;
    for (int group = 0; group < whole; group++)
        for (int lane = 0; lane < GROUP_BLOCKS; lane += LANES)
            dot_blocks(tile, format, R, T, x, width, group, GROUP_BLOCKS, lane, LANES);
    for (int lane = 0; lane < rest; lane += LANES)
        dot_blocks(tile, format, R, T, x, width, whole, rest, lane, rest - lane < LANES ? rest - lane : LANES);
}

// All rows, for T tokens from `token` on. The rows are cut into R runs, and a tile takes one row from each.
INLINE void dot_tokens(Rows rows, Format format, int R, int T, const Inputs *inputs, int token, float *out,
                       size_t stride) {
    const int run = (rows.count + R - 1) / R, last = rows.count - 1;
    for (int step = 0; step < run; step++) {
        DotTile tile;
        int row[MAX_ROWS];
        UNROLL for (int r = 0; r < R; r++) {
            row[r] = r * run + step < last ? r * run + step : last;
            tile.rows[r] = rows.start[row[r]];
            tile.next[r] = rows.start[row[r] < last ? row[r] + 1 : last];
            UNROLL for (int t = 0; t < T; t++) tile.totals[r][t] = broadcast(0);
        }
        dot_tile(&tile, format, R, T, inputs, token);
        UNROLL for (int r = 0; r < R; r++) {
            UNROLL for (int t = 0; t < T; t++) out[(token + t) * stride + row[r]] = sum_lanes(tile.totals[r][t]);
        }
    }
}

INLINE void dot_as(Format format, Rows rows, const Inputs *inputs, float *out, size_t stride) {
    int token = 0;
    for (; token + DOT_TOKENS <= inputs->tokens; token += DOT_TOKENS)
        dot_tokens(rows, format, 2, DOT_TOKENS, inputs, token, out, stride);
    for (; token + 2 <= inputs->tokens; token += 2) dot_tokens(rows, format, MAX_ROWS, 2, inputs, token, out, stride);
    if (token < inputs->tokens) dot_tokens(rows, format, MAX_ROWS, 1, inputs, token, out, stride);
}

static TARGET void dot(Rows rows, const Inputs *inputs, float *out, size_t stride) {
    if (rows.format == Q4) dot_as(Q4, rows, inputs, out, stride);
    if (rows.format == Q8) dot_as(Q8, rows, inputs, out, stride);
    if (rows.format == Q2) dot_as(Q2, rows, inputs, out, stride);
    if (rows.format == F16) dot_as(F16, rows, inputs, out, stride);
}
