// Streams, events and graph capture.

#include "streams.h"

#include <chrono>
#include <map>
#include <optional>
#include <thread>
#include <utility>

#include "queue.h"

namespace {

using Clock = std::chrono::steady_clock;

enum CaptureStatus { NOT_CAPTURING, CAPTURING, SPOILT };
enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Stream {
    int device;
    // Whether it takes turns with the legacy default stream.
    bool is_blocking;
    std::shared_ptr<Queue> queue = std::make_shared<Queue>(device);
    CaptureStatus capture = NOT_CAPTURING;
    CaptureMode capture_mode = GLOBAL;
    std::thread::id capturer = {};
};

struct Event {
    int device;
    bool keeps_time;
    // These are of the latest record.
    std::optional<Mark> mark = {};
    std::shared_ptr<Clock::time_point> time = {};
    bool is_captured = false;
};

auto& streams = immortal<std::map<void*, Stream>>();
auto& events = immortal<std::map<void*, Event>>();
auto& legacy_streams = immortal<std::map<int, Stream>>();
thread_local CaptureMode thread_capture_mode = GLOBAL;

// Handles are never used again, so a stale one is always noticed.
void* new_handle() {
    static std::uintptr_t last = 0x1000;
    return reinterpret_cast<void*>(last += 16);
}

bool is_legacy(void* stream) { return reinterpret_cast<std::uintptr_t>(stream) <= 1; }

template <class T>
T& find(std::map<void*, T>& all, void* handle) {
    auto found = all.find(handle);
    if (found == all.end()) die("%p is not a live stream or event of the kind expected", handle);
    return found->second;
}

Stream& stream_at(void* handle) {
    if (handle == reinterpret_cast<void*>(2)) die("the per-thread default stream is not modelled");
    if (!is_legacy(handle)) return find(streams, handle);
    int device = current_device();
    if (!legacy_streams.contains(device)) legacy_streams.emplace(device, Stream{device, false});
    return legacy_streams.at(device);
}

// The stream, made to wait for those that it takes turns with.
Stream& stream_for_work(void* handle) {
    Stream& stream = stream_at(handle);
    require(stream.capture != SPOILT, STREAM_CAPTURE_INVALIDATED);
    if (is_legacy(handle)) {
        for (auto& [_, other] : streams) {
            if (other.device != stream.device || !other.is_blocking) continue;
            if (other.capture != NOT_CAPTURING) {
                other.capture = SPOILT;
                throw STREAM_CAPTURE_IMPLICIT;
            }
            stream.queue->push_wait(other.queue->end());
        }
    } else if (stream.is_blocking && legacy_streams.contains(stream.device)) {
        stream.queue->push_wait(legacy_streams.at(stream.device).queue->end());
    }
    return stream;
}

// The end of a stream that the host asks about.
Mark end_of(void* handle) {
    refuse_during_capture();
    Stream& stream = stream_for_work(handle);
    if (stream.capture == NOT_CAPTURING) return stream.queue->end();
    stream.capture = SPOILT;
    throw STREAM_CAPTURE_UNSUPPORTED;
}

void create_stream(void** handle, unsigned flags) {
    constexpr unsigned NON_BLOCKING = 1;
    require(flags <= NON_BLOCKING);
    streams.emplace(*handle = new_handle(), Stream{current_device(), flags != NON_BLOCKING});
}

}  // namespace

void submit(void* handle, std::function<void()> work) {
    Stream& stream = stream_for_work(handle);
    require(stream.device == current_device(), INVALID_HANDLE);
    // Captured work goes into a graph, which the double never runs.
    if (stream.capture == NOT_CAPTURING) stream.queue->push(std::move(work), true);
}

void refuse_during_capture() {
    if (thread_capture_mode == RELAXED) return;
    for (auto& [_, stream] : streams) {
        bool forbids = stream.capturer == std::this_thread::get_id()
                           ? stream.capture_mode != RELAXED
                           : stream.capture_mode == GLOBAL && thread_capture_mode == GLOBAL;
        if (stream.capture != NOT_CAPTURING && forbids) {
            stream.capture = SPOILT;
            throw STREAM_CAPTURE_UNSUPPORTED;
        }
    }
}

// Halts all streams after the work that they have begun, or lets them go on.
EXPORT void double_freeze(int is_frozen) {
    std::lock_guard lock(big_lock);
    Queue::freeze(is_frozen != 0);
}

EXPORT Result cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    return enter(__func__, CONTEXT, [&] {
        if (least) *least = 0;
        if (greatest) *greatest = -5;
    });
}

EXPORT Result cuStreamCreate(void** stream, unsigned flags) {
    return enter(__func__, CONTEXT, [&] { create_stream(stream, flags); });
}

EXPORT Result cuStreamCreateWithPriority(void** stream, unsigned flags, int) {
    return enter(__func__, CONTEXT, [&] { create_stream(stream, flags); });
}

EXPORT Result cuStreamDestroy_v2(void* stream) {
    return enter(__func__, CONTEXT, [&] {
        require(!is_legacy(stream), INVALID_HANDLE);
        stream_at(stream).queue->close();
        streams.erase(stream);
    });
}

EXPORT Result cuStreamGetCtx(void* stream, void** context) {
    return enter(__func__, INIT, [&] { *context = context_of(stream_at(stream).device); });
}

EXPORT Result cuStreamQuery(void* stream) {
    return enter(__func__, CONTEXT, [&] { require(end_of(stream).is_reached(), NOT_READY); });
}

EXPORT Result cuStreamSynchronize(void* stream) {
    return enter(__func__, CONTEXT, [&] { end_of(stream).wait(); });
}

// It waits for the event's latest record, if there is one. The event may be another context's.
EXPORT Result cuStreamWaitEvent(void* handle, void* event_handle, unsigned flags) {
    return enter(__func__, CONTEXT, [&] {
        require(flags == 0);
        Stream& stream = stream_for_work(handle);
        Event& event = find(events, event_handle);
        if (event.is_captured || stream.capture != NOT_CAPTURING) {
            die("a wait involves a graph that is being captured");
        }
        if (event.mark) stream.queue->push_wait(*event.mark);
    });
}

EXPORT Result cuLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
    return enter(__func__, CONTEXT, [&] { submit(stream, [=] { function(argument); }); });
}

EXPORT Result cuEventCreate(void** event, unsigned flags) {
    enum { BLOCKING_SYNC = 1, DISABLE_TIMING = 2 };
    return enter(__func__, CONTEXT, [&] {
        require((flags & ~(BLOCKING_SYNC | DISABLE_TIMING)) == 0, NOT_SUPPORTED);
        events.emplace(*event = new_handle(), Event{current_device(), !(flags & DISABLE_TIMING)});
    });
}

EXPORT Result cuEventDestroy_v2(void* event) {
    return enter(__func__, CONTEXT, [&] {
        find(events, event);
        events.erase(event);
    });
}

EXPORT Result cuEventRecord(void* handle, void* stream_handle) {
    return enter(__func__, CONTEXT, [&] {
        Event& event = find(events, handle);
        Stream& stream = stream_for_work(stream_handle);
        require(event.device == stream.device, INVALID_HANDLE);
        event.is_captured = stream.capture != NOT_CAPTURING;
        if (event.is_captured) return;
        event.time = std::make_shared<Clock::time_point>();
        stream.queue->push([time = event.time] { *time = Clock::now(); }, false);
        event.mark = stream.queue->end();
    });
}

EXPORT Result cuEventQuery(void* handle) {
    bool is_pending = false;
    Result result = enter(__func__, CONTEXT, [&] {
        refuse_during_capture();
        Event& event = find(events, handle);
        require(!event.is_captured, CAPTURED_EVENT);
        is_pending = event.mark && !event.mark->is_reached() && !settings().answers_early;
    });
    // This is polled, and throwing is slow.
    return is_pending ? NOT_READY : result;
}

EXPORT Result cuEventElapsedTime(float* milliseconds, void* start_handle, void* end_handle) {
    return enter(__func__, CONTEXT, [&] {
        Event &start = find(events, start_handle), &end = find(events, end_handle);
        require(start.keeps_time && end.keeps_time && start.mark && end.mark, INVALID_HANDLE);
        require(start.device == end.device, INVALID_HANDLE);
        require(start.mark->is_reached() && end.mark->is_reached(), NOT_READY);
        *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
    });
}

EXPORT Result cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
    return enter(__func__, INIT, [&] { std::swap(*mode, thread_capture_mode); });
}

EXPORT Result cuStreamIsCapturing(void* handle, CaptureStatus* status) {
    return enter(__func__, CONTEXT, [&] {
        Stream& stream = stream_at(handle);
        for (auto& [_, other] : streams) {
            if (!is_legacy(handle) || !other.is_blocking || other.device != stream.device) continue;
            require(other.capture == NOT_CAPTURING, STREAM_CAPTURE_IMPLICIT);
        }
        *status = stream.capture;
    });
}

EXPORT Result cuStreamBeginCapture_v2(void* handle, CaptureMode mode) {
    return enter(__func__, CONTEXT, [&] {
        require(!is_legacy(handle), STREAM_CAPTURE_UNSUPPORTED);
        Stream& stream = stream_at(handle);
        require(stream.capture == NOT_CAPTURING, ILLEGAL_STATE);
        stream.capture = CAPTURING;
        stream.capture_mode = mode;
        stream.capturer = std::this_thread::get_id();
    });
}

EXPORT Result cuStreamEndCapture(void* handle, void** graph) {
    return enter(__func__, CONTEXT, [&] {
        CaptureStatus status = std::exchange(stream_at(handle).capture, NOT_CAPTURING);
        *graph = status == CAPTURING ? new_handle() : nullptr;
        require(status != NOT_CAPTURING, ILLEGAL_STATE);
        require(status != SPOILT, STREAM_CAPTURE_INVALIDATED);
    });
}

EXPORT Result cuGraphDestroy(void* graph) {
    return enter(__func__, INIT, [&] { require(graph != nullptr); });
}
