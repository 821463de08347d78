// The devices' addresses: which are live, who may use them, and where their bytes are.
#pragma once

#include <memory>

#include "driver.h"

// Device memory is stored with these bits flipped. Untouched pages then cost nothing, and yet read
// as garbage: a large number in every type.
constexpr unsigned char GARBAGE = 0x7b;

enum Kind { ALLOCATED, MAPPED, PINNED };

struct Region {
    Kind kind;
    Address start;
    std::size_t len;
    // Where it lies, or for host memory where it was asked for.
    int device;
    // Sets of devices, as bits.
    std::uint64_t readers, writers;
    unsigned char* bytes;
    // Keeps `bytes` valid.
    std::shared_ptr<void> owner;
    // Where lost traffic from another device goes instead.
    std::shared_ptr<unsigned char> wrong_bytes = {};

    bool is_on_device() const { return kind == ALLOCATED || kind == MAPPED; }
    unsigned char flipped_bits() const { return is_on_device() ? GARBAGE : 0; }
};

constexpr std::uint64_t ALL_DEVICES = ~0ull;
constexpr std::size_t DEVICE_BYTES = 8ull << 30;

// These need `big_lock`.

// Addresses at which the host has nothing, with a gap after them. They are never given out again.
Address new_addresses(std::size_t len, std::size_t alignment);
void add_region(Region region);
// The driver may or may not wait for the device before it frees memory, so this does the worst of
// both: it waits, but work that has not yet reached the memory will find it gone.
void remove_region(Address start);
// The region that holds the address, or null.
Region* region_at(Address address);
// Counts the bytes as used until the result is dropped. Throws if the device is full.
std::shared_ptr<void> charge(int device, std::size_t len);
std::size_t charged(int device);

// Maps fresh pages, or those of a file. A forked child doesn't get them.
std::shared_ptr<unsigned char> map_pages(std::size_t len, int fd = -1);

enum Use { READ, WRITE };

// Counts an access of a device to these bytes, if they are on the host.
void count_host_access(const Region& region, Use use, std::size_t len);

// For work that is running, without the lock: the region that holds all of the bytes.
// It aborts unless there is one, and the device may use it in that way.
Region check_access(const char* work, int device, Use use, Address address, std::size_t len);
