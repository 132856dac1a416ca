#include "engine.h"
#include <math.h>

bool engine_load(Engine *engine, Machine *machine, const Pack *pack, const Plan *plan, Fault *fault) {
    const Config *config = &pack->config;
    Budget *budget = &machine->budget;
    size_t batch = plan->batch;
    engine->machine = machine, engine->config = config, engine->plan = *plan;
    TAKE(budget, engine->residual, batch * config->hidden, fault);
    TAKE(budget, engine->added, batch * config->hidden, fault);
    TAKE(budget, engine->qkv, batch * qkv_width(config), fault);
    TAKE(budget, engine->logits, (size_t)min_int(LOGIT_ROWS, plan->batch) * config->vocab, fault);
    engine->normed = inputs_create(machine, plan->batch, config->hidden, fault);
    engine->attended = inputs_create(machine, plan->batch, query_width(config), fault);
    return sequences_create(&engine->sequences, budget, plan, fault) &&
           attention_create(&engine->attention, machine, config, &engine->sequences, plan->batch, fault) &&
           model_load(&engine->model, machine, pack, plan, fault) &&
           pipeline_create(&engine->pipeline, machine, &engine->model, &engine->plan, fault);
}

static bool move_borders(Engine *engine, const Plan *plan, bool growing, Fault *fault) {
    Cache *cache = &engine->pipeline.residency.cache;
    for (int layer = 0; layer < engine->config->layers; layer++) {
        Ffn *ffn = &engine->model.layers[layer].ffn;
        int resident = plan->resident[layer];
        for (int neuron = ffn->resident; plan->sparse && neuron < resident; neuron++)
            cache_drop(cache, ffn->index * engine->config->neurons + neuron);
        if ((resident > ffn->resident) == growing &&
            !ffn_set_resident(ffn, engine->machine, engine->model.pack->bundle_bytes, resident, fault))
            return false;
    }
    return !plan->sparse || (plan->cold_neurons > cache->capacity) != growing ||
           cache_resize(cache, &engine->machine->budget, plan->cold_neurons, fault);
}

bool engine_resize(Engine *engine, const Plan *plan, Fault *fault) {
    Budget *budget = &engine->machine->budget;
    for (int layer = 0; layer < engine->config->layers; layer++)
        if (plan->sparse != engine->plan.sparse || plan->hot[layer] != engine->plan.hot[layer])
            return fail(fault, FAULT_PLAN, "A running engine cannot change its mode or its hot neurons. Launch again.");
    stream_stop(&engine->pipeline.stream);
    // Shrink first and grow after, so that neither the old budget nor the new is exceeded on the way.
    if (!move_borders(engine, plan, false, fault)) return false;
    budget_set_limit(budget, plan->memory_bytes);
    return move_borders(engine, plan, true, fault);
}

// ---- Steps that each row takes by itself. ----

typedef struct {
    Engine *engine;
    const float *residual, *norm;
    const Ffn *ffn;
} RowStep;

static void normalise_row(void *context, int row, int thread) {
    (void)thread;
    const RowStep *step = context;
    Engine *engine = step->engine;
    int hidden = engine->config->hidden;
    const float *x = step->residual + (size_t)row * hidden;
    float *out = engine->normed.values + (size_t)row * hidden, squares[BLOCK] = {0}, sum = 0;
    for (int first = 0; first < hidden; first += BLOCK)
        for (int i = 0; i < BLOCK; i++) squares[i] += x[first + i] * x[first + i];
    for (int i = 0; i < BLOCK; i++) sum += squares[i];
    float scale = 1 / sqrtf(sum / (float)hidden + engine->config->norm_eps);
    for (int i = 0; i < hidden; i++) out[i] = x[i] * scale * step->norm[i];
    inputs_round(engine->machine->kernels, &engine->normed, row);
}

static void normalise(Engine *engine, const float *residual, int count, const float *norm) {
    engine->normed.tokens = count;
    pool_run(engine->machine->pool, count, normalise_row, &(RowStep){engine, residual, norm, NULL});
}

static void round_attended_row(void *context, int row, int thread) {
    (void)thread;
    Engine *engine = context;
    inputs_round(engine->machine->kernels, &engine->attended, row);
}

// Add a block's output to the residual. An FFN's is still spread over the threads' totals.
static void add_row(void *context, int row, int thread) {
    (void)thread;
    const RowStep *step = context;
    Engine *engine = step->engine;
    size_t hidden = engine->config->hidden;
    float *added = engine->added + row * hidden, *residual = engine->residual + row * hidden;
    if (step->ffn)
        clusters_sum(engine->model.pack, step->ffn, engine->pipeline.scratches, engine->machine->threads, row, added);
    for (size_t i = 0; i < hidden; i++) residual[i] += added[i];
}

// ---- A layer. ----

static void show(const Pass *pass, const char *name, int layer, const float *data, size_t width) {
    if (pass->tap) pass->tap(name, layer, data, pass->count * width * sizeof *data);
}

static void attention_block(Engine *engine, const Pass *pass, int index) {
    Machine *machine = engine->machine;
    const Layer *layer = &engine->model.layers[index];
    int hidden = engine->config->hidden;
    int64_t start = platform_now();
    show(pass, "residual", index, engine->residual, hidden);
    normalise(engine, engine->residual, pass->count, layer->attention_norm);
    show(pass, "attention_norm", index, engine->normed.values, hidden);
    matrix_apply(machine, &layer->qkv, &engine->normed, engine->qkv);
    show(pass, "qkv", index, engine->qkv, qkv_width(engine->config));
    flash_poll(machine->flash); // so that the timeline sees reads end about when they do

    attention_run(&engine->attention, index, engine->qkv, engine->attended.values);
    show(pass, "attend", index, engine->attended.values, engine->attended.width);
    engine->attended.tokens = pass->count;
    pool_run(machine->pool, pass->count, round_attended_row, engine);
    matrix_apply(machine, &layer->output, &engine->attended, engine->added);
    show(pass, "output", index, engine->added, hidden);
    pool_run(machine->pool, pass->count, add_row, &(RowStep){.engine = engine});
    timeline_record(&machine->timeline, STAGE_ATTENTION, index, NO_CLUSTER, ALL_THREADS, start, platform_now());
}

static void unpack_masks(Engine *engine, const Pass *pass, int layer) {
    size_t neurons = engine->config->neurons, bytes = (neurons + 7) / 8;
    const uint8_t *bits = pass->masks + (size_t)layer * pass->count * bytes;
    for (int row = 0; row < pass->count; row++, bits += bytes)
        for (size_t i = 0; i < neurons; i++) engine->pipeline.mask[row * neurons + i] = bits[i / 8] >> (i % 8) & 1;
}

static void ffn_block(Engine *engine, const Pass *pass, int index, bool sparse) {
    const Layer *layer = &engine->model.layers[index];
    normalise(engine, engine->residual, pass->count, layer->ffn_norm);
    show(pass, "ffn_norm", index, engine->normed.values, engine->config->hidden);
    if (sparse && pass->masks) unpack_masks(engine, pass, index);
    pipeline_run(&engine->pipeline, &layer->ffn, &engine->normed, sparse, pass->masks);
    if (sparse && pass->tap)
        pass->tap("mask", index, engine->pipeline.mask, (size_t)pass->count * engine->config->neurons);
    pool_run(engine->machine->pool, pass->count, add_row, &(RowStep){.engine = engine, .ffn = &layer->ffn});
    show(pass, "ffn", index, engine->added, engine->config->hidden);
}

bool engine_forward(Engine *engine, const Pass *pass, Fault *fault) {
    const Config *config = engine->config;
    Machine *machine = engine->machine;
    bool sparse = pass->sparse && engine->plan.sparse;
    for (int row = 0; row < pass->count; row++)
        if (pass->rows[row].token < 0 || pass->rows[row].token >= config->vocab)
            return fail(fault, FAULT_INPUT, "Token %d is not in the model's vocabulary. Use the pack's own tokenizer.",
                        pass->rows[row].token);
    if (!sequences_place(&engine->sequences, pass->rows, pass->count, fault)) return false;

    timeline_next_pass(&machine->timeline);
    stream_start(&engine->pipeline.stream, &engine->model, &engine->plan, sparse);
    attention_begin(&engine->attention, pass->rows, pass->count);
    for (int row = 0; row < pass->count; row++)
        model_embed(&engine->model, machine->flash, pass->rows[row].token,
                    engine->residual + (size_t)row * config->hidden);
    for (int layer = 0; layer < config->layers; layer++) {
        attention_block(engine, pass, layer);
        ffn_block(engine, pass, layer, sparse);
    }
    show(pass, "residual", config->layers, engine->residual, config->hidden);
    return flash_healthy(machine->flash, fault);
}

const float *engine_logits(Engine *engine, int first, int count, Tap *tap) {
    const Config *config = engine->config;
    int64_t start = platform_now();
    normalise(engine, engine->residual + (size_t)first * config->hidden, count, engine->model.norm);
    show(&(Pass){.count = count, .tap = tap}, "norm", config->layers, engine->normed.values, config->hidden);
    matrix_apply(engine->machine, &engine->model.head, &engine->normed, engine->logits);
    timeline_record(&engine->machine->timeline, STAGE_LOGITS, config->layers, NO_CLUSTER, ALL_THREADS, start,
                    platform_now());
    return engine->logits;
}
