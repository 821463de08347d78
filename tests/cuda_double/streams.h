// What the other files need of streams. Both functions need `big_lock`.
#pragma once

#include "driver.h"

// Queues work on a stream of the current context.
void submit(void* stream, std::function<void()> work);

// For a call that is not allowed while a graph is captured, unless the thread is relaxed.
// It fails the call, and spoils the capture.
void refuse_during_capture();
