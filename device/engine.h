// The forward pass: the twin of the chapter `engine`. One pass over rows serves prefill, decode and batches.
// The main thread calls these.
#pragma once
#include "attention.h"
#include "pipeline.h"

enum { LOGIT_ROWS = 6 };

// Shown each stage's result, for `verify`.
typedef void Tap(const char *name, int layer, const void *data, size_t bytes);

typedef struct {
    const Row *rows;
    int count;
    bool sparse;          // compute only the predicted neurons, if the plan is a sparse one
    const uint8_t *masks; // [layer][row][neuron / 8] bits to use in place of the predictor, or NULL
    Tap *tap;             // or NULL
} Pass;

typedef struct {
    Machine *machine;
    const Config *config;
    Plan plan;
    Model model;
    Sequences sequences;
    Attention attention;
    Pipeline pipeline;
    float *residual, *added; // [row][hidden]
    float *qkv, *logits;
    Inputs normed, attended;
} Engine;

// `engine` starts zeroed and must not move. The machine and the pack must outlive it, and the machine owns its memory.
bool engine_load(Engine *engine, Machine *machine, const Pack *pack, const Plan *plan, Fault *fault);
// Move the borders of the hot and cold regions to those of `plan`. Its other settings are not looked at.
bool engine_resize(Engine *engine, const Plan *plan, Fault *fault);
bool engine_forward(Engine *engine, const Pass *pass, Fault *fault);
// The logits of up to LOGIT_ROWS rows of the last pass, valid until the next call.
const float *engine_logits(Engine *engine, int first, int count, Tap *tap);
