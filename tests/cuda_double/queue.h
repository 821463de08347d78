// What runs a stream's work: a thread that takes jobs in order, after seeded delays.
// Everything here needs `big_lock`. Waiting gives it up for the while.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <random>

#include "driver.h"

class Queue;

// The point in a queue after its first `jobs` jobs.
struct Mark {
    std::shared_ptr<Queue> queue;
    std::uint64_t jobs;

    bool is_reached() const;
    void wait() const;
};

class Queue : public std::enable_shared_from_this<Queue> {
public:
    explicit Queue(int device);

    // The job runs without the lock.
    void push(std::function<void()> job, bool may_be_delayed);
    void push_wait(Mark mark);
    Mark end() { return {shared_from_this(), pushed}; }

    // The thread ends once it has run all its jobs.
    void close();

    // Waits for all that is queued on the device now, on closed queues too.
    static void drain(int device);

    static void freeze(bool is_frozen);

private:
    friend Mark;
    void run();
    void dawdle();

    const int device;
    std::minstd_rand random;
    std::deque<std::function<void()>> jobs;
    std::uint64_t pushed = 0, finished = 0;
    bool is_closed = false;
    std::condition_variable_any has_news, has_progressed;
};
