// The way into a call, and the calls about the driver, its devices and their contexts.

#include "driver.h"

#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

std::mutex big_lock;

namespace {

constexpr int MAX_DEVICES = 64;
constexpr int MAX_CONTEXT_DEPTH = 32;

struct Context {
    bool is_retained;
};
Context contexts[MAX_DEVICES];

// Plain arrays, since calls may come from the destructors of a thread's other variables.
thread_local Context* context_stack[MAX_CONTEXT_DEPTH];
thread_local int context_depth;
thread_local bool may_call = true;

std::atomic<pid_t> initialized_in;

// Calls of the function with this name don't return meanwhile.
std::atomic<const char*> held_function;
std::atomic<int> held_calls;

bool is_held(const char* function) {
    const char* held = held_function;
    return held && strcmp(held, function) == 0;
}

std::uint64_t number_in(const char* variable, std::uint64_t otherwise) {
    const char* text = getenv(variable);
    return text ? strtoull(text, nullptr, 0) : otherwise;
}

// DOUBLE_FAIL=<function>:<n> makes that function's n-th call fail, without any effect.
bool is_told_to_fail(const char* function) {
    static const char* const order = getenv("DOUBLE_FAIL");
    static std::uint64_t calls;
    size_t len = strlen(function);
    if (!order || strncmp(order, function, len) != 0 || order[len] != ':') return false;
    return ++calls == strtoull(order + len + 1, nullptr, 10);
}

Context* retained(void* handle) {
    for (Context& context : contexts) {
        if (&context == handle && context.is_retained) return &context;
    }
    throw INVALID_CONTEXT;
}

void push_context(void* handle) {
    if (context_depth == MAX_CONTEXT_DEPTH) die("a thread pushes contexts and doesn't pop them");
    context_stack[context_depth] = retained(handle);
    context_depth++;
}

}  // namespace

const Settings& settings() {
    static const Settings settings{
        // Ranks get different delays from one seed.
        .seed = number_in("TEST_SEED", 0) ^ number_in("RANK", 0) << 48,
        .devices = int(number_in("DOUBLE_DEVICES", 1)),
        .capability = int(number_in("DOUBLE_CAPABILITY", 75)),
        .has_peer_access = number_in("DOUBLE_PEER_ACCESS", 1) != 0,
        .can_share = number_in("DOUBLE_NO_SHARING", 0) == 0,
        .answers_early = number_in("DOUBLE_EARLY_QUERIES", 0) != 0,
        .lost_peer_traffic = number_in("DOUBLE_LOST_PEER_TRAFFIC", 0),
    };
    return settings;
}

Result enter(const char* function, Needs needs, const std::function<void()>& body) {
    // This comes before the lock, which a forked child may have inherited while it was held.
    pid_t owner = initialized_in;
    if (owner == 0 ? needs != NOTHING : owner != getpid()) return NOT_INITIALIZED;
    if (!may_call) return NOT_PERMITTED;
    if (needs == CONTEXT && context_depth == 0) return INVALID_CONTEXT;

    if (is_held(function)) {
        held_calls++;
        while (is_held(function)) usleep(1000);
        held_calls--;
    }
    std::lock_guard lock(big_lock);
    if (is_told_to_fail(function)) return UNKNOWN;
    try {
        body();
    } catch (Result result) {
        return result;
    }
    return SUCCESS;
}

void die(const char* format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "CUDA double, pid %d: %s\n", getpid(), message);
    abort();
}

void check_device(int device) {
    require(device >= 0 && device < settings().devices, INVALID_DEVICE);
}

int current_device() {
    require(context_depth > 0, INVALID_CONTEXT);
    return int(context_stack[context_depth - 1] - contexts);
}

void* context_of(int device) { return &contexts[device]; }

void forbid_calls_on_this_thread() { may_call = false; }

EXPORT int double_is_here() { return 1; }

// Any call may block. This makes one function's do so, until it is called again with null.
EXPORT void double_hold(const char* function) { held_function = function; }
EXPORT int double_held_calls() { return held_calls; }

EXPORT Result cuInit(unsigned flags) {
    return enter(__func__, NOTHING, [&] {
        require(flags == 0);
        require(settings().devices > 0 && settings().devices <= MAX_DEVICES, NO_DEVICE);
        initialized_in = getpid();
    });
}

EXPORT Result cuDriverGetVersion(int* version) {
    return enter(__func__, NOTHING, [&] { *version = 12000; });
}

EXPORT Result cuGetErrorName(Result result, const char** name) {
#define AS_CASE(error, code) \
    case error: *name = "CUDA_ERROR_" #error; return SUCCESS;
    switch (result) {
        case SUCCESS: *name = "CUDA_SUCCESS"; return SUCCESS;
        ERRORS(AS_CASE)
    }
    *name = nullptr;
    return INVALID_VALUE;
}

EXPORT Result cuGetErrorString(Result result, const char** text) {
    Result known = cuGetErrorName(result, text);
    if (known == SUCCESS) *text = result == OUT_OF_MEMORY ? "out of memory" : "says the double";
    return known;
}

EXPORT Result cuDeviceGetCount(int* count) {
    return enter(__func__, INIT, [&] { *count = settings().devices; });
}

EXPORT Result cuDeviceGet(int* device, int ordinal) {
    return enter(__func__, INIT, [&] {
        check_device(ordinal);
        *device = ordinal;
    });
}

EXPORT Result cuDeviceGetName(char* name, int len, int device) {
    return enter(__func__, INIT, [&] {
        check_device(device);
        snprintf(name, len, "Test double");
    });
}

EXPORT Result cuDeviceGetUuid_v2(char (*uuid)[16], int device) {
    return enter(__func__, INIT, [&] {
        check_device(device);
        memset(*uuid, device + 1, sizeof *uuid);
    });
}

EXPORT Result cuDeviceGetAttribute(int* value, int attribute, int device) {
    enum { MULTIPROCESSORS = 16, UNIFIED_ADDRESSING = 41, MAJOR = 75, MINOR = 76 };
    enum { VIRTUAL_MEMORY = 102, FD_HANDLES = 103 };
    return enter(__func__, INIT, [&] {
        check_device(device);
        switch (attribute) {
            // Few enough that threads of a kernel take several turns on a few MiB.
            case MULTIPROCESSORS: *value = 7; break;
            case MAJOR: *value = settings().capability / 10; break;
            case MINOR: *value = settings().capability % 10; break;
            case UNIFIED_ADDRESSING:
            case VIRTUAL_MEMORY: *value = 1; break;
            case FD_HANDLES: *value = settings().can_share; break;
            default: die("device attribute %d is not modelled", attribute);
        }
    });
}

EXPORT Result cuDeviceCanAccessPeer(int* answer, int device, int peer) {
    return enter(__func__, INIT, [&] {
        check_device(device);
        check_device(peer);
        *answer = device != peer && settings().has_peer_access;
    });
}

EXPORT Result cuDevicePrimaryCtxRetain(void** context, int device) {
    return enter(__func__, INIT, [&] {
        check_device(device);
        contexts[device].is_retained = true;
        *context = context_of(device);
    });
}

EXPORT Result cuCtxPushCurrent_v2(void* context) {
    return enter(__func__, INIT, [&] { push_context(context); });
}

EXPORT Result cuCtxPopCurrent_v2(void** context) {
    return enter(__func__, CONTEXT, [&] {
        context_depth--;
        if (context) *context = context_stack[context_depth];
    });
}

EXPORT Result cuCtxSetCurrent(void* context) {
    return enter(__func__, INIT, [&] {
        if (context) retained(context);
        if (context_depth > 0) context_depth--;
        if (context) push_context(context);
    });
}

EXPORT Result cuCtxGetCurrent(void** context) {
    return enter(__func__, INIT, [&] {
        *context = context_depth > 0 ? context_stack[context_depth - 1] : nullptr;
    });
}
