#include "queue.h"

#include <signal.h>
#include <unistd.h>

#include <list>
#include <thread>
#include <vector>

namespace {

// The queues that have a thread.
auto& running = immortal<std::list<std::shared_ptr<Queue>>>();
bool frozen;

}  // namespace

bool Mark::is_reached() const { return queue->finished >= jobs; }

void Mark::wait() const {
    queue->has_progressed.wait(big_lock, [&] { return is_reached(); });
}

Queue::Queue(int device) : device(device) {
    static std::uint64_t serial;
    std::seed_seq seeds{settings().seed, settings().seed >> 32, serial++};
    random.seed(seeds);
}

void Queue::push(std::function<void()> job, bool may_be_delayed) {
    jobs.push_back([this, job = std::move(job), may_be_delayed] {
        if (may_be_delayed) dawdle();
        job();
    });
    has_news.notify_one();
    if (pushed++ > 0) return;
    running.push_back(shared_from_this());
    std::thread([self = shared_from_this()] { self->run(); }).detach();
}

void Queue::push_wait(Mark mark) {
    if (mark.is_reached()) return;
    auto wait = [mark] {
        std::lock_guard lock(big_lock);
        mark.wait();
    };
    push(wait, false);
}

void Queue::close() {
    is_closed = true;
    has_news.notify_one();
}

void Queue::drain(int device) {
    std::vector<Mark> ends;
    for (auto& queue : running) {
        if (queue->device == device) ends.push_back(queue->end());
    }
    for (Mark& end : ends) end.wait();
}

void Queue::freeze(bool is_frozen) {
    frozen = is_frozen;
    for (auto& queue : running) queue->has_news.notify_one();
}

void Queue::run() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), "cuda-double");
    forbid_calls_on_this_thread();

    std::unique_lock lock(big_lock);
    for (;;) {
        has_news.wait(lock, [&] { return jobs.empty() ? is_closed : !frozen; });
        if (jobs.empty()) break;
        auto job = std::move(jobs.front());
        jobs.pop_front();
        lock.unlock();
        job();
        lock.lock();
        finished++;
        has_progressed.notify_all();
    }
    running.remove(shared_from_this());
}

// Mostly not at all, and now and then for long enough that other streams get well ahead.
void Queue::dawdle() {
    unsigned draw = random() % 100;
    if (draw < 3) {
        usleep(500 + random() % 2000);
    } else if (draw < 25) {
        usleep(random() % 100);
    }
}
