/* A stand-in for libcuda.so.1, and a GPU's threads as coroutines. See emulator.py. */
#include <stdint.h>
#include <ucontext.h>

void *(*find_function)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    *function = find_function(name);
    if (found) *found = !*function;
    return 0;
}

enum { MOST_THREADS = 1024 };
static ucontext_t scheduler, contexts[MOST_THREADS];
static char stacks[MOST_THREADS][32768], is_done[MOST_THREADS];
static int block, thread, is_misaligned, exchanged[MOST_THREADS];
static void (*kernel)(void *), *arguments;
const char *failed_assertion;

int emulated_read_ptx_sreg_tid_x(void) { return thread; }
int emulated_read_ptx_sreg_ctaid_x(void) { return block; }
void emulated_assertfail(const char *message) { failed_assertion = message; }

void emulated_alignment(uintptr_t address, uint64_t alignment) {
    if (address % alignment) is_misaligned = 1;
}

/* Every thread of the block takes one turn before this one goes on. */
void emulated_barrier_cta_sync_aligned_all(void) { swapcontext(&contexts[thread], &scheduler); }

int emulated_shfl_sync_bfly_i32(int mask, int value, int distance) {
    exchanged[thread] = value;
    emulated_barrier_cta_sync_aligned_all();
    value = exchanged[thread ^ distance];
    emulated_barrier_cta_sync_aligned_all();
    return value;
}

/* PTX's dp2a.s32.u32: two signed halfwords, times the lower or the upper two unsigned bytes. */
int emulated_idp2a_s_u(uint32_t halfwords, uint32_t bytes, int is_upper, uint32_t sum) {
    bytes >>= 16 * (is_upper & 1);
    return sum + (int16_t)halfwords * (bytes & 255) + (int16_t)(halfwords >> 16) * (bytes >> 8 & 255);
}

static void run_thread(void) {
    kernel(arguments);
    is_done[thread] = 1;
}

static void run_block_in_turns(int threads) {
    for (thread = 0; thread < threads; thread++) {
        getcontext(&contexts[thread]);
        contexts[thread].uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = sizeof *stacks};
        contexts[thread].uc_link = &scheduler;
        makecontext(&contexts[thread], run_thread, is_done[thread] = 0);
    }
    for (int running = 1; running;)
        for (running = thread = 0; thread < threads; thread++)
            if (!is_done[thread]) running = !swapcontext(&scheduler, &contexts[thread]);
}

/* Gives whether an access was misaligned. */
int run_grid(void (*function)(void *), void *table, int blocks, int threads, int cooperate) {
    kernel = function, arguments = table, is_misaligned = 0;
    for (block = blocks - 1; block >= 0; block--)
        if (cooperate) run_block_in_turns(threads);
        else for (thread = threads - 1; thread >= 0; thread--) kernel(arguments);
    return is_misaligned;
}
