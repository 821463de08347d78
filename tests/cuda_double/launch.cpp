// Modules and launches. The PTX only tells which kernels exist: what runs is their source.

#include <list>
#include <string>
#include <string_view>

#include "host_gpu.h"
#include "streams.h"

// It needs host_gpu.h before it.
#include "kernels.cuh"

namespace {

// Each checks what the kernel takes on trust.

void check(const Layout& layout, u64 bytes, u64 element) {
    if (layout.axes == 0) return;
    if (layout.axes > MAX_AXES) die("a layout has %llu axes", layout.axes);
    u64 total = layout.run;
    for (u64 axis = 0; axis < layout.axes; axis++) total *= layout.lens[axis];
    if (total == 0 || layout.start + bytes > total) die("an operand runs past its layout");
    if (layout.start % element || layout.run % element) die("a layout splits elements");
}

void check(const Copy& copy, u64) {
    check(copy.from_layout, copy.bytes, 1);
    check(copy.to_layout, copy.bytes, 1);
}

void check(const Fold& fold, u64 element) {
    if (fold.op < SUM || fold.op > PREMUL_SUM) die("a fold has the op %u", fold.op);
    if (fold.bytes % element) die("a fold of %llu bytes splits an element", fold.bytes);
    if (fold.source_count == 0 || fold.source_count > MAX_SOURCES) {
        die("a fold has %u sources", fold.source_count);
    }
    check(fold.source_layout, fold.bytes, element);
    check(fold.dest_layout, fold.bytes, element);

    // Here threads run in order, which would hide the race.
    for (u32 s = 0; s < fold.source_count && fold.dest_layout.axes == 0; s++) {
        if (s == fold.strided_source && fold.source_layout.axes > 0) continue;
        u64 dest = fold.dest, source = fold.sources[s];
        if (dest != source && dest < source + fold.bytes && source < dest + fold.bytes) {
            die("a fold's dest overlaps part of its source %u", s);
        }
    }
}

struct Kernel {
    const char* name;
    // Copies the parameter, as a launch does before it returns, and gives what each thread runs.
    std::function<void()> (*bind)(const void* parameter);
};

template <class Parameter, void (*BODY)(Parameter), u64 ELEMENT>
std::function<void()> bind(const void* pointer) {
    const Parameter& parameter = *static_cast<const Parameter*>(pointer);
    check(parameter, ELEMENT);
    return [parameter] { BODY(parameter); };
}

#define FOLD(type, element) {"fold_" #type, bind<Fold, fold_##type, element>}
const Kernel KERNELS[] = {
    {"copy", bind<Copy, copy, 1>},
    FOLD(f16, 2),  FOLD(bf16, 2),      FOLD(f32, 4),         FOLD(f64, 8),
    FOLD(i8, 1),   FOLD(i16, 2),       FOLD(i32, 4),         FOLD(i64, 8),
    FOLD(u8, 1),   FOLD(u16, 2),       FOLD(u32, 4),         FOLD(u64, 8),
    FOLD(bool, 1), FOLD(complex64, 8), FOLD(complex128, 16),
    FOLD(f16_to_f32, 2), FOLD(bf16_to_f32, 2),
};

// Both belong to one context.
struct Module {
    int device;
    std::string ptx;
};
struct Function {
    int device;
    const Kernel* kernel;
};
auto& modules = immortal<std::list<Module>>();
auto& functions = immortal<std::list<Function>>();

}  // namespace

const Region& Launch::region_for(Use use, u64 address, u32 size) {
    if (address & (size - 1)) {
        die("%s has a misaligned access of %u bytes at %#llx", kernel, size, address);
    }
    // Operands are used in turn, so the search starts at the latest.
    std::vector<Region>& known = regions[use];
    for (std::size_t tried = 0, i = latest[use]; tried < known.size(); tried++) {
        if (address >= known[i].start && address - known[i].start + size <= known[i].len) {
            return known[latest[use] = i];
        }
        if (++i == known.size()) i = 0;
    }
    return known.emplace_back(check_access(kernel, device, use, address, size));
}

EXPORT Result cuModuleLoadData(Module** module, const char* ptx) {
    return enter(__func__, CONTEXT, [&] {
        require(std::string_view(ptx).find("\n.version ") != std::string_view::npos, INVALID_PTX);
        require(settings().capability >= 75, INVALID_PTX);
        *module = &modules.emplace_back(current_device(), ptx);
    });
}

EXPORT Result cuModuleGetFunction(Function** function, Module* module, const char* name) {
    return enter(__func__, CONTEXT, [&] {
        require(module->device == current_device(), INVALID_HANDLE);
        std::string entry = ".entry " + std::string(name) + "(";
        require(module->ptx.find(entry) != std::string::npos, NOT_FOUND);
        for (const Kernel& kernel : KERNELS) {
            if (strcmp(kernel.name, name) != 0) continue;
            *function = &functions.emplace_back(module->device, &kernel);
            return;
        }
        die("the kernel %s is missing from the double's list", name);
    });
}

EXPORT Result cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                             unsigned threads, unsigned block_y, unsigned block_z, unsigned,
                             void* stream, void** parameters, void** extra) {
    return enter(__func__, CONTEXT, [&] {
        require(function->device == current_device(), INVALID_HANDLE);
        require(blocks > 0 && blocks < 1u << 31 && parameters && !extra);
        if (threads != BLOCK_THREADS || grid_y * grid_z * block_y * block_z != 1) {
            die("the kernels need a 1-D grid of blocks of %u threads", BLOCK_THREADS);
        }
        auto body = function->kernel->bind(parameters[0]);
        submit(stream, [=] {
            Launch current{function->kernel->name, function->device, u64(blocks) * threads};
            for (launch = &current; current.thread < current.threads; current.thread++) body();
            launch = nullptr;
        });
    });
}
