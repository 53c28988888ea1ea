/* Recycled memory for outputs and scratch.
 *
 * Each fresh page costs a page fault and zeroing, which takes longer than most kernels spend filling it. Training asks
 * for the same sizes on every step, so freed blocks are kept here, newest last.
 */
#include "runtime/platform.h"

#include <string.h>

#include "runtime/runtime.h"

/* AddressSanitizer would otherwise treat a block's slack, and an idle block, as memory in use. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)0)
#endif

enum { IDLE_SLOTS = 256, SIZES_PER_DOUBLING = 8, SMALLEST_STEP = 4096 };

/* The cache line before each block. */
typedef struct {
    _Alignas(FS_LINE_BYTES) size_t bytes; /* including the header */
} header;

static os_lock lock;
static struct {
    header *block;
    size_t bytes;
} idle[IDLE_SLOTS];
static int idle_count;
static size_t idle_bytes;

/* Rounding lets batches of slightly different shapes share blocks. */
static size_t size_class(size_t bytes) {
    size_t step = SMALLEST_STEP;
    while (bytes / step >= 2 * SIZES_PER_DOUBLING) step *= 2;
    return (bytes + step - 1) / step * step;
}

static header *take(int slot) {
    header *block = idle[slot].block;
    idle_bytes -= idle[slot].bytes;
    idle_count--;
    memmove(&idle[slot], &idle[slot + 1], (size_t)(idle_count - slot) * sizeof *idle);
    return block;
}

static void release(header *block) {
    ASAN_UNPOISON_MEMORY_REGION(block, block->bytes);
    os_deallocate(block, block->bytes);
}

/* Returns the slot of the smallest block that is large enough and wastes little (the newest, in a tie), or -1. */
static int best_fit(size_t bytes) {
    int best = -1;
    size_t too_large = bytes + bytes / 2;
    for (int slot = idle_count - 1; slot >= 0 && too_large > bytes; slot--)
        if (idle[slot].bytes >= bytes && idle[slot].bytes < too_large) best = slot, too_large = idle[slot].bytes;
    return best;
}

void *fs_alloc(size_t wanted) {
    if (wanted > SIZE_MAX / 4) return NULL;
    const size_t bytes = size_class(wanted + sizeof(header));
    os_acquire(&lock);
    const int slot = best_fit(bytes);
    header *block = slot < 0 ? NULL : take(slot);
    while (!block && !(block = os_allocate(bytes)) && idle_count) release(take(0));
    os_release(&lock);
    if (!block) return NULL;
    if (slot < 0) block->bytes = bytes;
    ASAN_POISON_MEMORY_REGION(block + 1, block->bytes - sizeof(header));
    ASAN_UNPOISON_MEMORY_REGION(block + 1, wanted);
    return block + 1;
}

void fs_free(void *data) {
    if (!data) return;
    header *block = (header *)data - 1;
    if (block->bytes > FS_IDLE_MEMORY_CAP) {
        release(block);
        return;
    }
    ASAN_POISON_MEMORY_REGION(data, block->bytes - sizeof(header));
    os_acquire(&lock);
    while (idle_count == IDLE_SLOTS || idle_bytes + block->bytes > FS_IDLE_MEMORY_CAP) release(take(0));
    idle[idle_count].block = block;
    idle[idle_count++].bytes = block->bytes;
    idle_bytes += block->bytes;
    os_release(&lock);
}

size_t fs_idle_memory(void) {
    os_acquire(&lock);
    size_t bytes = idle_bytes;
    os_release(&lock);
    return bytes;
}

static void hold_lock(void) { os_acquire(&lock); }
static void drop_lock(void) { os_release(&lock); }

void fs_memory_init(void) {
    os_lock_init(&lock);
    os_on_fork(hold_lock, drop_lock, drop_lock); /* a child must not inherit a half-finished update */
}
