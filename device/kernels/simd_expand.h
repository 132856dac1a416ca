// Quantized rows as halves, in their natural order. Needs `to_halves`.

// The codes of a group leave their lanes in one loop, and are scaled in another, so that both vectorise.
INLINE void expand_group(Format format, const uint8_t *words, const uint8_t *halves, int blocks, uint16_t *out) {
    uint8_t codes[GROUP];
    float scales[GROUP_BLOCKS], values[GROUP];
    int fields = 8 / (int)format;
    for (int block = 0; block < blocks; block++) {
        UNROLL for (int four = 0; four < BLOCK / 4; four++) {
            uint32_t word;
            memcpy(&word, words + 4 * (four / fields * blocks + block), sizeof word);
            word = word >> (four % fields * (int)format) & 0x01010101u * ((1u << format) - 1);
            memcpy(codes + block * BLOCK + 4 * four, &word, sizeof word);
        }
    }
    for (int block = 0; block < blocks; block += LANES)
        store_floats(scales + block, load_halves(halves + 2 * block, blocks - block < LANES ? blocks - block : LANES));
    for (int block = 0; block < blocks; block++)
        for (int i = block * BLOCK; i < (block + 1) * BLOCK; i++)
            values[i] = (codes[i] - zero_code(format)) * scales[block];
    to_halves(values, blocks * BLOCK, out);
}

static TARGET void expand(Format format, const uint8_t *row, int width, uint16_t *out) {
    if (format == F16) memcpy(out, row, row_bytes(F16, width));
    for (int first = 0; format != F16 && first < width; first += GROUP) {
        const uint8_t *words = row + code_bytes(format, first),
                      *halves = row + code_bytes(format, width) + first / BLOCK * 2;
        int blocks = (width - first < GROUP ? width - first : GROUP) / BLOCK;
        if (format == Q4)
            expand_group(Q4, words, halves, blocks, out + first);
        else
            expand_group(Q8, words, halves, blocks, out + first);
    }
}
