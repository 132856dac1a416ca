// What this machine's memory and flash can deliver at best: the limits that a benchmark is held against.
// The main thread calls these, between passes.
#pragma once
#include "machine.h"

// Bytes a second with which all threads together read `bytes` of memory. 0 on a fault.
double probe_memory(Machine *machine, size_t bytes, Fault *fault);
// Bytes a second from reads of `block` bytes at random places in `file`, with `depth` of them in flight.
double probe_flash(Machine *machine, const File *file, uint64_t size, size_t block, int depth, Fault *fault);
