#include "regions.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cinttypes>
#include <map>

#include "queue.h"

namespace {

auto& regions = immortal<std::map<Address, Region>>();
auto& used_bytes = immortal<std::map<int, std::atomic<std::size_t>>>();

std::atomic<std::size_t> crossed[2];

}  // namespace

Address new_addresses(std::size_t len, std::size_t alignment) {
    // Linux maps nothing here unless it is told to. Processes differ, as they do on a GPU.
    static Address next = 0x1000'0000'0000 + (Address(getpid() % 64) << 38);
    constexpr std::size_t GAP = 4096;
    Address start = (next + alignment - 1) / alignment * alignment;
    next = start + len + GAP;
    return start;
}

void add_region(Region region) { regions.emplace(region.start, std::move(region)); }

void remove_region(Address start) {
    // A caller that has been lied to is not to blame, and its test wants to see the wrong values.
    if (settings().answers_early) Queue::drain(current_device());
    regions.erase(start);
    Queue::drain(current_device());
}

Region* region_at(Address address) {
    auto after = regions.upper_bound(address);
    if (after == regions.begin()) return nullptr;
    Region& region = std::prev(after)->second;
    return address - region.start < region.len ? &region : nullptr;
}

std::shared_ptr<void> charge(int device, std::size_t len) {
    auto& used = used_bytes[device];
    require(len <= DEVICE_BYTES - used, OUT_OF_MEMORY);
    used += len;
    return {nullptr, [&used, len](void*) { used -= len; }};
}

std::size_t charged(int device) { return used_bytes[device]; }

std::shared_ptr<unsigned char> map_pages(std::size_t len, int fd) {
    int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    void* pages = mmap(nullptr, len, PROT_READ | PROT_WRITE, flags, fd, 0);
    require(pages != MAP_FAILED, OUT_OF_MEMORY);
    madvise(pages, len, MADV_DONTFORK);
    return {static_cast<unsigned char*>(pages), [len](void* pages) { munmap(pages, len); }};
}

Region check_access(const char* work, int device, Use use, Address address, std::size_t len) {
    std::lock_guard lock(big_lock);
    const Region* region = region_at(address);
    const char* fault = nullptr;
    if (!region) {
        fault = "is not allocated, mapped or pinned";
    } else if (len > region->start + region->len - address) {
        fault = "runs past the end of its allocation";
    } else if (!((use == READ ? region->readers : region->writers) >> device & 1)) {
        fault = "the device has not been given";
    } else {
        Region reached = *region;
        if (region->wrong_bytes && region->device != device &&
            settings().lost_peer_traffic >> use & 1) {
            reached.bytes = region->wrong_bytes.get();
        }
        return reached;
    }
    die("%s on device %d %s %zu bytes at %#" PRIx64 ", a range that %s", work, device,
        use == READ ? "reads" : "writes", len, address, fault);
}

void count_host_access(const Region& region, Use use, std::size_t len) {
    if (!region.is_on_device()) crossed[use] += len;
}

// The bytes that this process's devices have written to the host's memory, or read from it.
EXPORT std::size_t double_crossed_bytes(int to_host) { return crossed[to_host ? WRITE : READ]; }
