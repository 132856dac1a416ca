#include "probe.h"
#include <string.h>

enum { LINE = 64, STREAMS = 4, SHARE = 1 << 20, REPEATS = 7, FLASH_NS = 300000000 };

typedef struct {
    const uint8_t *data;
    atomic_uint sum; // so that the compiler cannot leave the reads out
} Sweep;

// One byte brings in its whole cache line, so this waits for memory and nothing else.
static void sweep_share(void *context, int index, int thread) {
    (void)thread;
    Sweep *sweep = context;
    const uint8_t *data = sweep->data + (size_t)index * SHARE;
    unsigned sum = 0;
    for (int at = 0; at < SHARE / STREAMS; at += LINE)
        for (int stream = 0; stream < STREAMS; stream++) sum += data[stream * (SHARE / STREAMS) + at];
    sweep->sum += sum;
}

static uint8_t *borrow(Machine *machine, size_t bytes, Region **region, Fault *fault) {
    *region = budget_reserve(&machine->budget, bytes, fault);
    return budget_resize(&machine->budget, *region, bytes, fault) ? memset((*region)->start, 1, bytes) : NULL;
}

double probe_memory(Machine *machine, size_t bytes, Fault *fault) {
    Region *region;
    int shares = (int)(bytes / SHARE);
    Sweep sweep = {.data = borrow(machine, bytes, &region, fault)};
    if (!sweep.data) return 0;
    int64_t best = INT64_MAX;
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        int64_t start = platform_now();
        pool_run(machine->pool, shares, sweep_share, &sweep);
        int64_t took = platform_now() - start + 1;
        best = took < best ? took : best;
    }
    budget_resize(&machine->budget, region, 0, fault);
    return 1e9 * shares * SHARE / (double)best;
}

double probe_flash(Machine *machine, const File *file, uint64_t size, size_t block, int depth, Fault *fault) {
    if (block > size) return fail(fault, FAULT_INPUT, "The pack is smaller than one block. Probe with smaller ones.");
    Region *region;
    size_t stride = round_up(block, PAGE) + 2 * PAGE;
    uint8_t *buffers = borrow(machine, depth * (stride + sizeof(Read)), &region, fault);
    if (!buffers) return 0;
    Read *reads = memset(buffers + depth * stride, 0, depth * sizeof(Read));
    uint64_t random = (uint64_t)platform_now(), count = 0;
    int64_t start = platform_now();
    while (platform_now() - start < FLASH_NS) {
        Read *batch = NULL;
        flash_poll(machine->flash);
        for (int i = 0; i < depth; i++) {
            if (!read_finished(&reads[i])) continue;
            random = random * 6364136223846793005 + 1442695040888963407;
            read_prepare(&reads[i], file, (random >> 24) % (size / block) * block, block, buffers + i * stride);
            reads[i].next = batch, batch = &reads[i], count++;
        }
        flash_submit(machine->flash, batch);
    }
    for (int i = 0; i < depth; i++) flash_wait(machine->flash, &reads[i]);
    double rate = 1e9 * (double)(count * block) / (double)(platform_now() - start);
    budget_resize(&machine->budget, region, 0, fault);
    return flash_healthy(machine->flash, fault) ? rate : 0;
}
