/* LD_PRELOAD library that masks CPU feature bits for every library in the process.
 *
 * Libraries detect CPU features with the CPUID instruction. With CPUID faulting enabled, Linux
 * raises SIGSEGV on CPUID, and the handler below emulates it with the masked bits cleared. Compile
 * with CPUID_MASKS set to five masks: EBX, ECX and EDX of leaf 7, then EAX and EDX of subleaf 1.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static const unsigned masks[] = {CPUID_MASKS};
static int is_masking;

static long allow_cpuid(int allow) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allow); }

static void emulate_cpuid(int signal_number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || *(unsigned short *)registers[REG_RIP] != 0xa20f) {
        is_masking = 0; /* Not CPUID (opcode 0F A2): re-raise with the default action. */
        signal(SIGSEGV, SIG_DFL);
        raise(SIGSEGV);
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) b &= ~masks[0], c &= ~masks[1], d &= ~masks[2];
    if (leaf == 7 && subleaf == 1) a &= ~masks[3], d &= ~masks[4];
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

/* Ignore other SIGSEGV handlers: those of Triton and the compiler would treat CPUID as a crash. */
int sigaction(int signal_number, const struct sigaction *action, struct sigaction *old_action) {
    typeof(sigaction) *libc_sigaction = dlsym(RTLD_NEXT, "sigaction");
    int is_ignored = is_masking && signal_number == SIGSEGV;
    return libc_sigaction(signal_number, is_ignored ? NULL : action, old_action);
}

sighandler_t signal(int signal_number, sighandler_t handler) {
    typeof(signal) *libc_signal = dlsym(RTLD_NEXT, "signal");
    return is_masking && signal_number == SIGSEGV ? SIG_DFL : libc_signal(signal_number, handler);
}

__attribute__((constructor)) static void enable_cpuid_mask(void) {
    struct sigaction action = {.sa_sigaction = emulate_cpuid, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL);
    is_masking = 1;
    if (allow_cpuid(0)) _exit(EXIT_FAILURE); /* Results without the mask would be invalid. */
}
