// Allocating, pinning, copying and setting memory.

#include <cstring>

#include "regions.h"
#include "streams.h"

namespace {

constexpr unsigned PORTABLE = 1, DEVICE_MAPPED = 2;

Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

void free_region(Kind kind, Address start) {
    refuse_during_capture();
    Region* region = region_at(start);
    require(region && region->kind == kind && region->start == start);
    remove_region(start);
}

// The real call may block on host memory that isn't pinned, and does block if both ends are on the
// host. Here both are faults.
void run_copy(int device, Address to, Address from, std::size_t len) {
    if (to < from + len && from < to + len) die("a copy's source and destination overlap");
    Region source = check_access("a copy", device, READ, from, len);
    Region dest = check_access("a copy", device, WRITE, to, len);
    if (!source.is_on_device() && !dest.is_on_device()) die("a copy goes from host to host");
    count_host_access(source, READ, len);
    count_host_access(dest, WRITE, len);
    const unsigned char* __restrict in = source.bytes + (from - source.start);
    unsigned char* __restrict out = dest.bytes + (to - dest.start);
    unsigned char flip = source.flipped_bits() ^ dest.flipped_bits();
#pragma omp simd
    for (std::size_t i = 0; i < len; i++) out[i] = in[i] ^ flip;
}

}  // namespace

EXPORT Result cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
    return enter(__func__, CONTEXT, [&] {
        *total = DEVICE_BYTES;
        *free = DEVICE_BYTES - charged(current_device());
    });
}

EXPORT Result cuMemAlloc_v2(Address* address, std::size_t len) {
    return enter(__func__, CONTEXT, [&] {
        refuse_during_capture();
        require(len > 0);
        int device = current_device();
        auto bill = charge(device, len);
        auto pages = map_pages(len);
        std::shared_ptr<void> owner(nullptr, [bill, pages](void*) {});
        *address = new_addresses(len, 256);
        std::uint64_t users = 1ull << device;
        add_region({ALLOCATED, *address, len, device, users, users, pages.get(), owner});
    });
}

EXPORT Result cuMemFree_v2(Address address) {
    return enter(__func__, CONTEXT, [&] { free_region(ALLOCATED, address); });
}

EXPORT Result cuMemHostAlloc(void** pointer, std::size_t len, unsigned flags) {
    return enter(__func__, CONTEXT, [&] {
        refuse_during_capture();
        require(len > 0 && flags <= (PORTABLE | DEVICE_MAPPED));
        require(len <= DEVICE_BYTES, OUT_OF_MEMORY);
        auto pages = map_pages(len);
        *pointer = memset(pages.get(), GARBAGE, len);
        add_region({PINNED, address_of(*pointer), len, current_device(), ALL_DEVICES, ALL_DEVICES,
                    pages.get(), pages});
    });
}

EXPORT Result cuMemFreeHost(void* pointer) {
    return enter(__func__, CONTEXT, [&] { free_region(PINNED, address_of(pointer)); });
}

EXPORT Result cuMemHostGetDevicePointer_v2(Address* address, void* pointer, unsigned flags) {
    return enter(__func__, CONTEXT, [&] {
        require(flags == 0);
        Address answer = address_of(pointer);
        Region* region = region_at(answer);
        require(region && !region->is_on_device() && region->readers >> current_device() & 1);
        *address = answer;
    });
}

EXPORT Result cuPointerGetAttribute(unsigned* value, int attribute, Address address) {
    enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9 };
    enum { HOST = 1, DEVICE = 2 };
    return enter(__func__, CONTEXT, [&] {
        Region* region = region_at(address);
        require(region != nullptr);
        switch (attribute) {
            case MEMORY_TYPE: *value = region->is_on_device() ? DEVICE : HOST; break;
            case DEVICE_ORDINAL: *value = region->device; break;
            default: die("pointer attribute %d is not modelled", attribute);
        }
    });
}

EXPORT Result cuMemcpyAsync(Address to, Address from, std::size_t len, void* stream) {
    return enter(__func__, CONTEXT, [&] {
        if (len == 0) return;
        submit(stream, [=, device = current_device()] { run_copy(device, to, from, len); });
    });
}

EXPORT Result cuMemsetD8Async(Address to, unsigned char value, std::size_t len, void* stream) {
    return enter(__func__, CONTEXT, [&] {
        if (len == 0) return;
        submit(stream, [=, device = current_device()] {
            Region dest = check_access("a memset", device, WRITE, to, len);
            memset(dest.bytes + (to - dest.start), value ^ dest.flipped_bits(), len);
        });
    });
}
