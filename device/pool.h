// The compute threads. The thread that calls `pool_run` is one of them, number 0; only it may call these.
#pragma once
#include "fault.h"

typedef struct Pool Pool;
typedef void Task(void *context, int index, int thread);

Pool *pool_create(int threads, Fault *fault);
void pool_free(Pool *pool);
// Run `task` for each index below `count`, and return when all have finished. Threads take indices as they become
// free, so a slow or descheduled core delays nothing but the task that it holds.
void pool_run(Pool *pool, int count, Task *task, void *context);
