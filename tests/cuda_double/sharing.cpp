// Device memory that is mapped by hand, and shared by descriptor. Each allocation is a memfd.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>

#include "regions.h"

namespace {

constexpr std::size_t GRANULE = 2 << 20;
constexpr int BY_DESCRIPTOR = 1;

struct Location {
    int type, device;
};

struct Properties {
    int type, handle_types;
    Location location;
    void* unused;
    std::uint64_t flags;
};

struct Access {
    Location location;
    int flags;
};

// It follows the memory in the file, and tells an importer what that is.
struct Trailer {
    static constexpr std::uint64_t MAGIC = 0x656c62756f645543;
    std::uint64_t magic, len, device;
};

// It lasts until its handle is released, and its last mapping has gone.
struct Physical {
    int fd;
    Trailer trailer;
    bool is_exportable;
    std::shared_ptr<void> bill = {};

    ~Physical() { close(fd); }
};

auto& handles = immortal<std::map<std::uint64_t, std::shared_ptr<Physical>>>();
// The length of each reserved range.
auto& reservations = immortal<std::map<Address, std::size_t>>();

std::uint64_t add_handle(std::shared_ptr<Physical> physical) {
    static std::uint64_t last;
    handles.emplace(++last, std::move(physical));
    return last;
}

std::shared_ptr<Physical> physical_at(std::uint64_t handle) {
    require(handles.contains(handle));
    return handles.at(handle);
}

int device_at(const Location& location) {
    constexpr int ON_DEVICE = 1;
    require(location.type == ON_DEVICE);
    check_device(location.device);
    return location.device;
}

void check(const Properties& properties) {
    constexpr int PINNED_TYPE = 1;
    require(properties.type == PINNED_TYPE && !properties.unused && properties.flags == 0);
    device_at(properties.location);
    bool is_shared = properties.handle_types == BY_DESCRIPTOR && settings().can_share;
    require(is_shared || properties.handle_types == 0, NOT_SUPPORTED);
}

Region& whole_mapping(Address start, std::size_t len) {
    Region* region = region_at(start);
    require(region && region->kind == MAPPED && region->start == start && region->len == len);
    return *region;
}

bool has_mapping(Address start, std::size_t len) {
    for (Address granule = start; granule < start + len; granule += GRANULE) {
        if (region_at(granule)) return true;
    }
    return false;
}

}  // namespace

EXPORT Result cuMemGetAllocationGranularity(std::size_t* len, const Properties* properties, int) {
    return enter(__func__, CONTEXT, [&] {
        check(*properties);
        *len = GRANULE;
    });
}

EXPORT Result cuMemCreate(std::uint64_t* handle, std::size_t len, const Properties* properties,
                          std::uint64_t flags) {
    return enter(__func__, CONTEXT, [&] {
        check(*properties);
        require(len > 0 && len % GRANULE == 0 && flags == 0);
        int device = properties->location.device;
        auto bill = charge(device, len);
        Trailer trailer{Trailer::MAGIC, len, std::uint64_t(device)};
        int fd = memfd_create("cuda-double", MFD_CLOEXEC);
        bool is_exportable = properties->handle_types != 0;
        auto physical = std::make_shared<Physical>(fd, trailer, is_exportable, bill);
        require(pwrite(fd, &trailer, sizeof trailer, len) == sizeof trailer, OUT_OF_MEMORY);
        *handle = add_handle(physical);
    });
}

EXPORT Result cuMemRelease(std::uint64_t handle) {
    return enter(__func__, CONTEXT, [&] { require(handles.erase(handle) == 1); });
}

// The descriptor is the caller's, and NVIDIA doesn't promise that it closes on exec.
EXPORT Result cuMemExportToShareableHandle(int* fd, std::uint64_t handle, int type,
                                           std::uint64_t flags) {
    return enter(__func__, CONTEXT, [&] {
        auto physical = physical_at(handle);
        require(physical->is_exportable && type == BY_DESCRIPTOR && flags == 0);
        *fd = dup(physical->fd);
        require(*fd >= 0, OUT_OF_MEMORY);
    });
}

// The descriptor stays the caller's.
EXPORT Result cuMemImportFromShareableHandle(std::uint64_t* handle, void* os_handle, int type) {
    return enter(__func__, CONTEXT, [&] {
        require(settings().can_share, NOT_SUPPORTED);
        int fd = int(reinterpret_cast<std::intptr_t>(os_handle));
        struct stat file;
        Trailer trailer;
        require(type == BY_DESCRIPTOR && fstat(fd, &file) == 0);
        off_t at = file.st_size - sizeof trailer;
        require(pread(fd, &trailer, sizeof trailer, at) == sizeof trailer);
        require(trailer.magic == Trailer::MAGIC);
        check_device(int(trailer.device));
        int own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
        require(own >= 0, OUT_OF_MEMORY);
        *handle = add_handle(std::make_shared<Physical>(own, trailer, false));
    });
}

EXPORT Result cuMemAddressReserve(Address* start, std::size_t len, std::size_t alignment, Address,
                                  std::uint64_t flags) {
    return enter(__func__, CONTEXT, [&] {
        require(len > 0 && len % GRANULE == 0 && (alignment & (alignment - 1)) == 0 && flags == 0);
        require(len <= DEVICE_BYTES, OUT_OF_MEMORY);
        reservations.emplace(*start = new_addresses(len, std::max(alignment, GRANULE)), len);
    });
}

EXPORT Result cuMemAddressFree(Address start, std::size_t len) {
    return enter(__func__, CONTEXT, [&] {
        require(reservations.contains(start) && reservations.at(start) == len);
        require(!has_mapping(start, len));
        reservations.erase(start);
    });
}

// No device may use the mapping until cuMemSetAccess.
EXPORT Result cuMemMap(Address start, std::size_t len, std::size_t offset, std::uint64_t handle,
                       std::uint64_t flags) {
    return enter(__func__, CONTEXT, [&] {
        auto physical = physical_at(handle);
        require(start % GRANULE == 0 && len == physical->trailer.len && offset == 0 && flags == 0);
        auto after = reservations.upper_bound(start);
        require(after != reservations.begin());
        auto [first, reserved] = *std::prev(after);
        require(start + len <= first + reserved && !has_mapping(start, len));

        auto pages = map_pages(len, physical->fd);
        std::shared_ptr<void> owner(nullptr, [physical, pages](void*) {});
        add_region({MAPPED, start, len, int(physical->trailer.device), 0, 0, pages.get(), owner,
                    settings().lost_peer_traffic ? map_pages(len) : nullptr});
    });
}

EXPORT Result cuMemUnmap(Address start, std::size_t len) {
    return enter(__func__, CONTEXT, [&] {
        whole_mapping(start, len);
        remove_region(start);
    });
}

EXPORT Result cuMemSetAccess(Address start, std::size_t len, const Access* list,
                             std::size_t count) {
    enum { MAY_READ = 1, MAY_WRITE = 2 };
    return enter(__func__, CONTEXT, [&] {
        Region& region = whole_mapping(start, len);
        for (const Access* access = list; access < list + count; access++) {
            int device = device_at(access->location);
            require(device == region.device || settings().has_peer_access, INVALID_DEVICE);
            std::uint64_t bit = 1ull << device;
            region.readers = (region.readers & ~bit) | (access->flags & MAY_READ ? bit : 0);
            region.writers = (region.writers & ~bit) | (access->flags & MAY_WRITE ? bit : 0);
        }
    });
}
