#include "model.h"
#include <stdio.h>

bool ffn_set_resident(Ffn *ffn, Machine *machine, size_t bundle_bytes, int count, Fault *fault) {
    size_t kept = ffn->resident * bundle_bytes / PAGE * PAGE, wanted = count * bundle_bytes;
    if (!budget_resize(&machine->budget, ffn->hot_region, wanted, fault)) return false;
    if (count > ffn->resident && !flash_load(machine->flash, ffn->bundles.file, ffn->bundles.offset + kept,
                                             wanted - kept, ffn->hot_region->start + kept, fault))
        return false;
    ffn->resident = count;
    return true;
}

static void load_ffn(Ffn *ffn, Source source, const Pack *pack, const Plan *plan) {
    const Config *config = &pack->config;
    snprintf(source.prefix, sizeof source.prefix, "layers.%d.experts.%d.", ffn->layer, ffn->expert);
    if (config->ffn_bias) {
        // Without a gate, the up row comes first in a bundle and takes the gate's part.
        ffn->gate_bias = load_floats(&source, config->gated ? "gate_bias" : "up_bias", config->neurons);
        if (config->gated) ffn->up_bias = load_floats(&source, "up_bias", config->neurons);
        ffn->down_bias = load_floats(&source, "down_bias", config->hidden);
    }
    ffn->bundles = pack_find(&pack->ffn, source.prefix, "bundles", config->neurons, pack->bundle_bytes, source.fault);
    ffn->hot_region = budget_reserve(&source.machine->budget, config->neurons * pack->bundle_bytes, source.fault);
    ffn_set_resident(ffn, source.machine, pack->bundle_bytes, plan->resident[ffn->layer], source.fault);
    source.file = &pack->predictors;
    if (plan->hot[ffn->layer] < config->neurons)
        ffn->predictor = predictor_load(&source, pack, plan->hot[ffn->layer], plan->thresholds[ffn->layer]);
}

static void load_layer(Layer *layer, int index, Source source, const Pack *pack, const Plan *plan) {
    const Config *config = &pack->config;
    snprintf(source.prefix, sizeof source.prefix, "layers.%d.", index);
    layer->attention_norm = load_floats(&source, "attention_norm", config->hidden);
    layer->ffn_norm = load_floats(&source, "ffn_norm", config->hidden);
    layer->qkv = load_matrix(&source, "qkv", pack->format, 0, qkv_width(config), config->hidden);
    layer->output = load_matrix(&source, "output", pack->format, 0, config->hidden, query_width(config));
    if (config->attention_bias) {
        layer->qkv.bias = load_floats(&source, "qkv_bias", qkv_width(config));
        layer->output.bias = load_floats(&source, "output_bias", config->hidden);
    }
    layer->ffn = (Ffn){.layer = index, .expert = 0, .index = index * config->experts};
    load_ffn(&layer->ffn, source, pack, plan);
}

bool model_load(Model *model, Machine *machine, const Pack *pack, const Plan *plan, Fault *fault) {
    const Config *config = &pack->config;
    if (plan->sparse && !pack->predictor)
        return fail(fault, FAULT_PLAN, "Sparse mode needs predictors, and this pack has none. Run `pi2lab calibrate`.");
    Source source = {.machine = machine, .file = &pack->fixed, .fault = fault};
    size_t embedding_row = row_bytes(pack->embedding_format, config->hidden);
    *model = (Model){.pack = pack};
    model->embedding = pack_find(&pack->fixed, "", "embedding", config->vocab, embedding_row, fault);
    model->norm = load_floats(&source, "norm", config->hidden);
    model->head = load_matrix(&source, config->tied_embeddings ? "embedding" : "head", pack->embedding_format, 0,
                              config->vocab, config->hidden);
    TAKE(&machine->budget, model->embedding_buffer, embedding_row + 2 * PAGE, fault);
    TAKE(&machine->budget, model->layers, config->layers, fault);
    for (int index = 0; index < config->layers && no_fault(fault); index++)
        load_layer(&model->layers[index], index, source, pack, plan);
    return no_fault(fault);
}

void model_embed(const Model *model, Flash *flash, int token, float *out) {
    const Pack *pack = model->pack;
    size_t bytes = row_bytes(pack->embedding_format, pack->config.hidden);
    const uint8_t *row = model->head.data + token * bytes;
    if (!pack->config.tied_embeddings) {
        Read read;
        row = read_prepare(&read, model->embedding.file, model->embedding.offset + token * bytes, bytes,
                           model->embedding_buffer);
        flash_submit(flash, &read);
        flash_wait(flash, &read);
    }
    decode_row(pack->embedding_format, row, pack->config.hidden, out);
}
