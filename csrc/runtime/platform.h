/* Threads, locks, atomics and pages, on POSIX and Windows. Include it before any system header. */
#ifndef FS_PLATFORM_H
#define FS_PLATFORM_H

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <stdbool.h>
#include <stdint.h>
#include <windows.h>

typedef volatile LONG64 atomic_count;
typedef SRWLOCK os_lock;
typedef CONDITION_VARIABLE os_signal;
#define OS_THREAD(name, argument) DWORD WINAPI name(void *argument)

static inline int64_t count_load(atomic_count *x) { return InterlockedCompareExchange64(x, 0, 0); }
static inline void count_store(atomic_count *x, int64_t value) { InterlockedExchange64(x, value); }
static inline int64_t count_take(atomic_count *x) { return InterlockedExchangeAdd64(x, 1); }
static inline bool count_swap(atomic_count *x, int64_t from, int64_t to) {
    return InterlockedCompareExchange64(x, to, from) == from;
}

static inline void os_lock_init(os_lock *lock) { InitializeSRWLock(lock); }
static inline void os_acquire(os_lock *lock) { AcquireSRWLockExclusive(lock); }
static inline void os_release(os_lock *lock) { ReleaseSRWLockExclusive(lock); }
static inline void os_signal_init(os_signal *signal) { InitializeConditionVariable(signal); }
static inline void os_notify(os_signal *signal) { WakeConditionVariable(signal); }
static inline void os_wait(os_signal *signal, os_lock *lock) { SleepConditionVariableSRW(signal, lock, INFINITE, 0); }

static inline bool os_start_thread(LPTHREAD_START_ROUTINE body, void *argument) {
    HANDLE thread = CreateThread(NULL, 0, body, argument, 0, NULL);
    return thread && CloseHandle(thread);
}

static inline int os_current_core(void) { return -1; }
static inline void os_leave_core(int core) { (void)core; }

static inline int64_t os_nanoseconds(void) {
    LARGE_INTEGER ticks, lr;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&lr);
    return (int64_t)(1e9 * (double)ticks.QuadPart / (double)lr.QuadPart);
}

static inline void os_on_fork(void (*before)(void), void (*parent)(void), void (*child)(void)) {
    (void)before, (void)parent, (void)child; /* Windows does not fork */
}

static inline void *os_allocate(size_t bytes) { return _aligned_malloc(bytes, 64); }
static inline void os_deallocate(void *block, size_t bytes) { (void)bytes, _aligned_free(block); }

#else

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

typedef _Atomic int64_t atomic_count;
typedef pthread_mutex_t os_lock;
typedef pthread_cond_t os_signal;
#define OS_THREAD(name, argument) void *name(void *argument)

static inline int64_t count_load(atomic_count *x) { return atomic_load(x); }
static inline void count_store(atomic_count *x, int64_t value) { atomic_store(x, value); }
static inline int64_t count_take(atomic_count *x) { return atomic_fetch_add(x, 1); }
static inline bool count_swap(atomic_count *x, int64_t from, int64_t to) {
    return atomic_compare_exchange_strong(x, &from, to);
}

static inline void os_lock_init(os_lock *lock) { pthread_mutex_init(lock, NULL); }
static inline void os_acquire(os_lock *lock) { pthread_mutex_lock(lock); }
static inline void os_release(os_lock *lock) { pthread_mutex_unlock(lock); }
static inline void os_signal_init(os_signal *signal) { pthread_cond_init(signal, NULL); }
static inline void os_notify(os_signal *signal) { pthread_cond_signal(signal); }
static inline void os_wait(os_signal *signal, os_lock *lock) { pthread_cond_wait(signal, lock); }

/* The thread starts with every signal blocked, so that Ctrl-C reaches the interpreter. */
static inline bool os_start_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    bool started = pthread_create(&thread, NULL, body, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (started) pthread_detach(thread);
    return started;
}

#ifdef __linux__
static inline int os_current_core(void) { return sched_getcpu(); }

/* Moves this thread to any other core that it may use. It is not pinned there. */
static inline void os_leave_core(int core) {
    cpu_set_t allowed, others;
    if (core < 0 || core >= CPU_SETSIZE || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    others = allowed;
    CPU_CLR(core, &others);
    if (CPU_COUNT(&others) && sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
static inline int os_current_core(void) { return -1; }
static inline void os_leave_core(int core) { (void)core; }
#endif

static inline int64_t os_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void os_on_fork(void (*before)(void), void (*parent)(void), void (*child)(void)) {
    pthread_atfork(before, parent, child);
}

/* Large blocks are mapped, so that freeing returns them to the system, and ask for huge pages:
 * a matmul walks down matrix columns, touching one small page per row. */
enum { OS_MAPPED_BYTES = 1 << 20, OS_HUGE_PAGE = 2 << 20, OS_LARGEST_SMALL_PAGE = 64 << 10 };

static inline size_t os_mapped_size(size_t bytes) {
    return (bytes + OS_LARGEST_SMALL_PAGE - 1) / OS_LARGEST_SMALL_PAGE * OS_LARGEST_SMALL_PAGE;
}

static inline void *os_allocate(size_t bytes) {
    if (bytes < OS_MAPPED_BYTES) {
        void *block;
        return posix_memalign(&block, 64, bytes) == 0 ? block : NULL;
    }
    size_t size = os_mapped_size(bytes);
    char *mapped = mmap(NULL, size + OS_HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    size_t lead = -(uintptr_t)mapped % OS_HUGE_PAGE;
    if (lead) munmap(mapped, lead);
    munmap(mapped + lead + size, OS_HUGE_PAGE - lead);
#ifdef MADV_HUGEPAGE
    madvise(mapped + lead, size, MADV_HUGEPAGE);
#endif
    return mapped + lead;
}

static inline void os_deallocate(void *block, size_t bytes) {
    if (bytes < OS_MAPPED_BYTES) free(block);
    else munmap(block, os_mapped_size(bytes));
}

#endif

static inline int64_t os_microseconds(void) { return os_nanoseconds() / 1000; }

#endif
