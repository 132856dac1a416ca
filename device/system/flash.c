#include "flash.h"
#include "lock.h"
#include "uring.h"
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    READERS = 12,
    READER_STACK = 128 << 10,
    BUFFERED_PIECE = 128 << 10,
    LOAD_BYTES = 1 << 20,
    LOADS_AT_ONCE = 4,
    MAX_FILES = 8, // a pack has three, and so has a draft model's
    CUT_SHORT = -1
};

struct Flash {
    Uring *uring; // NULL: the reader threads do the work
    Lock submitting, reaping;
    Read *unsubmitted, **unsubmitted_end; // under `submitting`; there is an end only while some thread submits

    Emulator *emulator;           // NULL: a read finishes when the real disk delivers it
    _Atomic int64_t reaped_until; // every read that the ring had finished by then has been reaped
    _Atomic int64_t late_ns;

    pthread_t readers[READERS];
    int started;
    pthread_mutex_t mutex; // guards the next three
    Read *head, **tail;
    bool closing;
    pthread_cond_t wake;

    atomic_int in_flight, error;
    _Atomic uint64_t bytes, reads;
    _Atomic(const File *) files[MAX_FILES]; // those that have been read, and then NULL
};

bool file_open(File *file, const char *path, bool direct) {
    int descriptor = platform_open(path, &direct);
    if (descriptor < 0) return false;
    *file = (File){
        .descriptor = descriptor,
        .direct = direct,
        .alignment = direct ? platform_read_alignment(descriptor) : PAGE,
        .in_memory = platform_is_in_memory(descriptor),
        .opened = platform_stamp(descriptor),
    };
    return true;
}

static void remember_file(Flash *flash, const File *file) {
    for (int i = 0; i < MAX_FILES; i++) {
        const File *held = atomic_load(&flash->files[i]);
        if (!held && atomic_compare_exchange_strong(&flash->files[i], &held, file)) return;
        if (held == file) return;
    }
}

// Read whatever is missing after the first `done` bytes, and hand the read back to its owner, or to the emulator.
static void finish(Flash *flash, Read *read, size_t done) {
    const File *file = read->file;
    bool from_ring = done == read->bytes;
    while (done < read->bytes) {
        // A buffered read passes through the page cache, so it goes in pieces that the budget's allowance covers.
        size_t piece = read->bytes - done;
        if (!file->direct && piece > BUFFERED_PIECE) piece = BUFFERED_PIECE;
        ssize_t got = pread(file->descriptor, read->into + done, piece, (off_t)(read->offset + done));
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) {
            atomic_store(&flash->error, got ? errno : CUT_SHORT);
            break;
        }
        if (!file->direct) platform_forget(file->descriptor, read->offset + done, (size_t)got);
        done += (size_t)got;
    }
    if (flash->emulator) {
        // The ring does not say when a read ended, and polling late must not count against the disk.
        emulator_read_done(read, from_ring ? flash->reaped_until : platform_now());
        return;
    }
    read->finished = platform_now();
    atomic_store(&read->in_flight, false);
    atomic_fetch_sub(&flash->in_flight, 1);
}

static void *serve_reads(void *argument) {
    Flash *flash = argument;
    for (;;) {
        pthread_mutex_lock(&flash->mutex);
        while (!flash->head && !flash->closing) pthread_cond_wait(&flash->wake, &flash->mutex);
        Read *read = flash->head;
        if (read) flash->head = read->next;
        if (!flash->head) flash->tail = &flash->head;
        pthread_mutex_unlock(&flash->mutex);
        if (!read) return NULL;
        finish(flash, read, 0);
    }
}

static bool start_readers(Flash *flash) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, READER_STACK);
    while (flash->started < READERS &&
           !pthread_create(&flash->readers[flash->started], &attributes, serve_reads, flash))
        flash->started++;
    pthread_attr_destroy(&attributes);
    return flash->started > 0;
}

Flash *flash_create(IoMethod method, Fault *fault) {
    Flash *flash = calloc(1, sizeof *flash);
    if (flash) {
        pthread_mutex_init(&flash->mutex, NULL);
        pthread_cond_init(&flash->wake, NULL);
        flash->tail = &flash->head;
        // Android kills a process that so much as asks for io_uring.
        bool wants_uring = method == IO_AUTO || method == IO_URING;
        if (wants_uring && !platform_is_android()) flash->uring = uring_create(FLASH_DEPTH);
        if (flash->uring || (method != IO_URING && start_readers(flash))) return flash;
    }
    flash_free(flash);
    if (method == IO_URING) fail(fault, FAULT_PLAN, "This system offers no io_uring. Set the plan's io to auto.");
    fail(fault, FAULT_DEVICE, "Cannot start the threads that read from flash. Close other programs and try again.");
    return NULL;
}

bool flash_emulate(Flash *flash, const FlashProfile *profile, Fault *fault) {
    if (!profile->bytes_s) return true;
    flash->emulator = emulator_create(profile);
    return flash->emulator || fail(fault, FAULT_DEVICE, "No memory is left. Close other programs and try again.");
}

bool flash_is_emulated(const Flash *flash) { return flash->emulator; }

void flash_free(Flash *flash) {
    if (!flash) return;
    for (int64_t since = platform_now(); flash_busy(flash); platform_relax(since)) {
        flash_poll(flash);
        // Nobody wants these reads any more, so only the real ones are waited for.
        if (flash->emulator) flash->in_flight -= emulator_release(flash->emulator, INT64_MAX);
    }
    pthread_mutex_lock(&flash->mutex);
    flash->closing = true;
    pthread_cond_broadcast(&flash->wake);
    pthread_mutex_unlock(&flash->mutex);
    for (int i = 0; i < flash->started; i++) pthread_join(flash->readers[i], NULL);
    uring_free(flash->uring);
    emulator_free(flash->emulator);
    pthread_cond_destroy(&flash->wake);
    pthread_mutex_destroy(&flash->mutex);
    free(flash);
}

const char *flash_method(const Flash *flash, const File *file) {
    if (!file->direct) return "buffered";
    return flash->uring ? "uring" : "threads";
}

uint8_t *read_prepare(Read *read, const File *file, uint64_t offset, size_t bytes, uint8_t *buffer) {
    size_t lead = offset % file->alignment;
    read->file = file;
    read->offset = offset - lead;
    read->bytes = round_up(lead + bytes, file->alignment);
    read->into = buffer;
    read->next = NULL;
    atomic_store(&read->in_flight, true);
    return buffer + lead;
}

// One file of a pack may be buffered while the others are direct, and only `finish` drops what it reads. A read from
// memory is a copy, which the ring would only pass to a thread of the kernel's.
static bool suits_uring(const File *file) { return file->direct && !file->in_memory; }

// Submitting takes as long as computing a cluster, so a thread that finds another at it leaves its reads to that one.
static void leave_for_uring(Flash *flash, Read *reads, Read **end) {
    lock_acquire(&flash->submitting);
    bool others_will = flash->unsubmitted_end;
    *(others_will ? flash->unsubmitted_end : &flash->unsubmitted) = reads;
    flash->unsubmitted_end = end;
    while (!others_will && flash->unsubmitted) {
        for (Read *read = flash->unsubmitted; read; read = read->next)
            uring_queue(flash->uring, read->file->descriptor, read->offset, read->bytes, read->into, read);
        flash->unsubmitted = NULL;
        flash->unsubmitted_end = &flash->unsubmitted;
        lock_release(&flash->submitting);
        for (Read *refused; (refused = uring_submit(flash->uring));) finish(flash, refused, 0);
        lock_acquire(&flash->submitting);
    }
    if (!others_will) flash->unsubmitted_end = NULL;
    lock_release(&flash->submitting);
}

static void submit_to_uring(Flash *flash, Read *reads) {
    Read *direct = NULL, **direct_end = &direct, *others = NULL, **others_end = &others;
    for (Read *read = reads; read; read = read->next) {
        if (suits_uring(read->file)) {
            *direct_end = read;
            direct_end = &read->next;
        } else {
            *others_end = read;
            others_end = &read->next;
        }
    }
    *direct_end = *others_end = NULL;
    if (direct) leave_for_uring(flash, direct, direct_end);
    for (Read *read = others, *next; read; read = next) {
        next = read->next; // a finished read is its owner's again
        finish(flash, read, 0);
    }
}

static void submit_to_readers(Flash *flash, Read *reads) {
    pthread_mutex_lock(&flash->mutex);
    for (*flash->tail = reads; *flash->tail; flash->tail = &(*flash->tail)->next) pthread_cond_signal(&flash->wake);
    pthread_mutex_unlock(&flash->mutex);
}

void flash_submit(Flash *flash, Read *reads) {
    if (!reads) return;
    int64_t now = platform_now();
    for (Read *read = reads; read; read = read->next) {
        remember_file(flash, read->file);
        read->submitted = now;
        flash->in_flight++;
        flash->reads++;
        flash->bytes += read->bytes;
    }
    int64_t last_due = flash->emulator ? emulator_hold(flash->emulator, reads, now) : 0;
    if (flash->uring)
        submit_to_uring(flash, reads);
    else
        submit_to_readers(flash, reads);
    if (!flash->emulator) return;
    // Starting the reads, or doing them in this thread, may itself outlast the emulated device.
    int64_t overrun = platform_now() - last_due;
    if (overrun > 0) flash->late_ns += overrun;
}

// Returns whether the ring was seen to be empty, with no other thread still at work on what it held.
static bool reap(Flash *flash) {
    if (!lock_try(&flash->reaping)) return false;
    int result;
    for (Read *read; (read = uring_reap(flash->uring, &result));) finish(flash, read, result > 0 ? (size_t)result : 0);
    lock_release(&flash->reaping);
    return true;
}

static void poll_emulated(Flash *flash) {
    int64_t now = platform_now();
    if (flash->uring && reap(flash)) flash->reaped_until = now;
    int released = emulator_release(flash->emulator, now);
    if (released) flash->in_flight -= released;
}

void flash_poll(Flash *flash) {
    if (flash->emulator)
        poll_emulated(flash);
    else if (flash->uring && uring_has_results(flash->uring))
        reap(flash);
}

void flash_relax(Flash *flash, int64_t since, int64_t looked) {
    if (flash->emulator && emulator_sleep(flash->emulator, looked)) return;
    bool disk_is_late = flash->emulator && emulator_is_overdue(flash->emulator, looked);
    platform_relax(since);
    if (disk_is_late) flash->late_ns += platform_now() - looked;
}

void flash_wake(Flash *flash) {
    if (flash->emulator) emulator_wake(flash->emulator);
}

void flash_wait(Flash *flash, const Read *read) {
    int64_t since = platform_now();
    for (int64_t looked = since; flash_poll(flash), !read_finished(read); looked = platform_now())
        flash_relax(flash, since, looked);
}

bool flash_load(Flash *flash, const File *file, uint64_t offset, size_t bytes, uint8_t *into, Fault *fault) {
    Read reads[LOADS_AT_ONCE] = {0};
    bytes = round_up(bytes, PAGE);
    for (size_t at = 0; at < bytes; at += LOAD_BYTES) {
        Read *read = &reads[at / LOAD_BYTES % LOADS_AT_ONCE];
        flash_wait(flash, read);
        read_prepare(read, file, offset + at, bytes - at < LOAD_BYTES ? bytes - at : LOAD_BYTES, into + at);
        flash_submit(flash, read);
    }
    for (int i = 0; i < LOADS_AT_ONCE; i++) flash_wait(flash, &reads[i]);
    return flash_healthy(flash, fault);
}

// What has gone wrong with a file since it was opened, or NULL. Costs one fstat.
static const char *file_problem(const File *file) {
    if (!file || !file->opened.bytes) return NULL;
    FileStamp now = platform_stamp(file->descriptor);
    if (now.bytes == file->opened.bytes && now.modified == file->opened.modified) return NULL;
    return now.bytes < file->opened.bytes ? "has been cut short" : "has changed";
}

bool flash_healthy(const Flash *flash, Fault *fault) {
    int error = atomic_load(&flash->error);
    if (error)
        return fail(fault, FAULT_PACK,
                    "A read from the pack failed: %s. Check the disk and the pack, then launch again.",
                    error == CUT_SHORT ? "the file has been cut short" : strerror(error));
    for (int i = 0; i < MAX_FILES; i++) {
        const char *problem = file_problem(atomic_load(&flash->files[i]));
        if (problem)
            return fail(fault, FAULT_PACK,
                        "A file of the pack %s since it was opened. Open the pack again, which checks it.", problem);
    }
    return true;
}

bool flash_busy(const Flash *flash) { return atomic_load(&flash->in_flight) > 0; }
uint64_t flash_bytes(const Flash *flash) { return flash->bytes; }
uint64_t flash_reads(const Flash *flash) { return flash->reads; }
uint64_t flash_late_reads(const Flash *flash) { return flash->emulator ? emulator_late_reads(flash->emulator) : 0; }
double flash_late_seconds(const Flash *flash) { return (double)flash->late_ns / 1e9; }
