/* Counts the cache lines of some mappings that one thread touches, on x86-64.
 *
 * The mappings are protected, so each access faults. The handler notes its line, lets that one
 * instruction run, and protects the page again.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { LINE = 64, PAGE = 4096, TRAP_FLAG = 0x100, MOST_LINES = 1 << 16, MOST_PAGES = 16 };

static uintptr_t lines[MOST_LINES];
static int count;
static pid_t counted_thread;
static _Thread_local void *opened[MOST_PAGES];
static _Thread_local int opened_count;

static void on_fault(int signal, siginfo_t *info, void *context) {
    (void)signal;
    uintptr_t address = (uintptr_t)info->si_addr;
    int known = 0;
    while (known < count && lines[known] != address / LINE) known++;
    if (known == count && count < MOST_LINES && gettid() == counted_thread) lines[count++] = address / LINE;
    opened[opened_count] = (void *)(address / PAGE * PAGE);
    mprotect(opened[opened_count++], PAGE, PROT_READ | PROT_WRITE);
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] |= TRAP_FLAG;
}

static void on_step(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    while (opened_count > 0) mprotect(opened[--opened_count], PAGE, PROT_NONE);
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG;
}

/* Watches a mapping for the calling thread, until the process ends. */
void watch(void *start, size_t len) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, NULL);
    counted_thread = gettid();
    mprotect(start, len, PROT_NONE);
}

/* The number of distinct lines since the last call. */
int take_count(void) {
    int taken = count;
    count = 0;
    return taken;
}
