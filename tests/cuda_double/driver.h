// A test double of NVIDIA's driver, libcuda.so.
// docs/internals/cuda-driver.md says what it checks.
// This header has what all its files share: results, settings, contexts and the way into a call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

// The driver's result codes, each after "CUDA_ERROR_".
#define ERRORS(X)                                                                                  \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(NO_DEVICE, 100)                \
    X(INVALID_DEVICE, 101) X(INVALID_CONTEXT, 201) X(INVALID_PTX, 218) X(INVALID_HANDLE, 400)      \
    X(ILLEGAL_STATE, 401) X(NOT_FOUND, 500) X(NOT_READY, 600)                                      \
    X(NOT_PERMITTED, 800) X(NOT_SUPPORTED, 801) X(STREAM_CAPTURE_UNSUPPORTED, 900)                 \
    X(STREAM_CAPTURE_INVALIDATED, 901) X(STREAM_CAPTURE_IMPLICIT, 906) X(CAPTURED_EVENT, 907)      \
    X(UNKNOWN, 999)

#define AS_ENUMERATOR(name, code) name = code,
enum Result : int { SUCCESS = 0, ERRORS(AS_ENUMERATOR) };

#define EXPORT extern "C" __attribute__((visibility("default")))

using Address = std::uint64_t;

// From the environment.
struct Settings {
    std::uint64_t seed;
    int devices, capability;
    bool has_peer_access, can_share, answers_early;
    // A bit for each `Use` of another device's memory that misses it.
    std::uint64_t lost_peer_traffic;
};
const Settings& settings();

// Guards all state. Calls hold it, except while they wait. Work on a stream runs without it.
extern std::mutex big_lock;

// What a call needs before it can begin.
enum Needs { NOTHING, INIT, CONTEXT };

// Runs the body of a driver call, which returns its result early by throwing it.
Result enter(const char* function, Needs needs, const std::function<void()>& body);

inline void require(bool condition, Result otherwise = INVALID_VALUE) {
    if (!condition) throw otherwise;
}

// For what a GPU would answer with a fault or with wrong data, and not with a result code.
[[noreturn]] __attribute__((format(printf, 1, 2))) void die(const char* format, ...);

// Only primary contexts exist, so a device's number also names its context.
void check_device(int device);
int current_device();
void* context_of(int device);

// Marks this thread as a stream's, on which no driver call is allowed.
void forbid_calls_on_this_thread();

// A global that is never destroyed, since streams run on while the process exits.
template <class T>
T& immortal() {
    return *new T;
}
