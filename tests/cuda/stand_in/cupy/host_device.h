// Runs CUDA source on the host: thread indices, barriers, shuffles and atomics.
//
// A block's threads are fibers. Each warp runs as far as it can before the next one starts, in an order that changes
// from block to block, so a missing barrier gives a wrong result. A barrier or a shuffle that only some threads reach
// is an error, and so is an argument of the wrong type.

#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <type_traits>
#include <utility>

#define __global__ inline
#define __device__
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace host {

enum { LANES = 32, MOST_THREADS = 1024, STACK_BYTES = 32 << 10 };
enum State { READY, SHUFFLING, AT_BARRIER, DONE };

static struct Fiber {
    jmp_buf place;  // swapcontext would make a system call at every switch
    State state;
    bool started, turn;
    char offered[2][8], stack[STACK_BYTES];
} fibers[MOST_THREADS];
static jmp_buf scheduler;
static std::function<void()> kernel;

__attribute__((noinline)) static void stop(State state) {
    fibers[threadIdx.x].state = state;
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void run_for_ever() {
    for (;; stop(DONE)) kernel();
}

__attribute__((noinline)) static void resume(unsigned thread) {
    Fiber &fiber = fibers[threadIdx.x = thread];
    if (_setjmp(scheduler)) return;
    if (fiber.started) _longjmp(fiber.place, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack, context.uc_stack.ss_size = STACK_BYTES, fiber.started = true;
    makecontext(&context, run_for_ever, 0);
    setcontext(&context);
}

// Wakes the threads of a range that are in a state, and counts them.
static unsigned wake(unsigned first, unsigned count, State state) {
    unsigned woken = 0;
    for (Fiber *fiber = fibers + first; fiber < fibers + first + count; fiber++)
        if (fiber->state == state) fiber->state = READY, woken++;
    return woken;
}

static const char *run_block(bool backwards) {
    const unsigned threads = blockDim.x;
    for (unsigned t = 0; t < threads; t++) fibers[t].state = READY, fibers[t].turn = false;
    for (unsigned arrived = threads; arrived; arrived = wake(0, threads, AT_BARRIER)) {
        if (arrived < threads) return "only some threads of a block reach a barrier";
        for (unsigned w = 0; w < threads; w += LANES) {
            const unsigned first = backwards ? threads - LANES - w : w;
            for (unsigned lanes = LANES; lanes; lanes = wake(first, LANES, SHUFFLING)) {
                if (lanes < LANES) return "only some threads of a warp reach a shuffle";
                for (unsigned lane = 0; lane < LANES; lane++) resume(first + (backwards ? LANES - 1 - lane : lane));
            }
        }
    }
    return nullptr;
}

// The arguments come as CUDA takes them, a pointer to each. `types` has two characters for each: a kind and a size.
template <typename... Parameter, size_t... I>
const char *launch(void (*function)(Parameter...), std::index_sequence<I...>, void **arguments, const char *types) {
    if (strlen(types) != 2 * sizeof...(I)) return "the number of arguments is wrong";
    for (bool fits : {(types[2 * I] == 'f') == std::is_floating_point<Parameter>::value &&
                      (types[2 * I] != 'p' || std::is_pointer<Parameter>::value) &&
                      types[2 * I + 1] - '0' == sizeof(Parameter)...})
        if (!fits) return "an argument has the wrong type";
    if (!gridDim.x || !blockDim.x || blockDim.x % LANES || blockDim.x > MOST_THREADS) return "the grid is not valid";
    kernel = [=] { function(*(Parameter *)arguments[I]...); };
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        if (const char *fault = run_block(blockIdx.x % 2)) {
            for (Fiber &fiber : fibers) fiber.started = false;
            return fault;
        }
    return nullptr;
}

template <typename... Parameter> std::index_sequence_for<Parameter...> positions(void (*)(Parameter...)) { return {}; }

}  // namespace host

#define EXPORT(name)                                                                                            \
    extern "C" const char *launch_##name(unsigned blocks, unsigned threads, void **values, const char *types) { \
        gridDim.x = blocks, blockDim.x = threads;                                                               \
        return host::launch(name, host::positions(name), values, types);                                        \
    }

inline void __syncthreads() { host::stop(host::AT_BARRIER); }

template <typename T> T __shfl_xor_sync(unsigned, T value, int distance) {
    const bool turn = host::fibers[threadIdx.x].turn ^= true;  // a lane may offer its next value before this is read
    memcpy(host::fibers[threadIdx.x].offered[turn], &value, sizeof value);
    host::stop(host::SHUFFLING);
    memcpy(&value, host::fibers[threadIdx.x ^ distance].offered[turn], sizeof value);
    return value;
}

template <typename T> T atomicAdd(T *sum, T term) { return std::exchange(*sum, *sum + term); }
template <typename T> T atomicCAS(T *slot, T old, T value) { return std::exchange(*slot, *slot == old ? value : *slot); }

inline float __int_as_float(int bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}
