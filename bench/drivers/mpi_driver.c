/* `allfold bench` for an MPI: the same options, shapes, data, timing and checks. Those are in
 * case.rs, values.rs, timing.rs and check.rs of crates/allfold-cli/src/bench. Change them together.
 *
 *   driver [COLLECTIVE,...] [--sizes 8,1K,25M] [--dtype f32|bf16] [--out-of-place]
 *          [--duration SECONDS] [--json]
 *   driver --serve FOLDER
 *
 * With --serve, each line of the pipe FOLDER/RANK is such a command line, and the ranks sleep between
 * lines. Reductions are sums. A wrong result is a failure.
 */
#include <getopt.h>
#include <malloc.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PERIOD = 1021, LINE_BYTES = 64, ROOT = 0, TAG = 0, MAX_WORDS = 16 };
enum { WARM_UP_BATCHES = 2, MIN_BATCHES = 5, MIN_LONG_BATCHES = 3 };
static const double MIN_BATCH_SECONDS = 2e-3, LONG_BATCH_SECONDS = 20e-3;

enum collective {
    ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL, BROADCAST,
    SEND_RECV, BARRIER, COLLECTIVES
};
static const char *const NAMES[COLLECTIVES] = {
    "all-reduce", "reduce",     "reduce-scatter", "all-gather", "gather",
    "scatter",    "all-to-all", "broadcast",      "send-recv",  "barrier",
};

struct options {
    char *collectives, *sizes;
    bool is_bf16, out_of_place, as_json;
    double duration;
};

/* A part of the whole array, in elements. */
struct range {
    size_t start, len;
};

struct trial {
    enum collective collective;
    bool in_place;
    size_t width; /* The bytes of an element. */
    MPI_Datatype type;
    MPI_Op sum;
    size_t len, block_len;
    struct range in, out;
    char *whole; /* Only when in place, where `input` and `output` point into it. */
    char *input, *output;
};

struct pattern {
    char bytes[PERIOD * sizeof(float)];
};

/* The most seconds that any rank took for a batch: in the calls themselves, and in all. */
struct batch {
    double timed, elapsed;
};

static int rank, ranks;
static MPI_Op bf16_sum;

static _Noreturn void fail(const char *message) {
    fprintf(stderr, "driver: %s\n", message);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void *allocate(size_t count, size_t size) {
    void *memory = malloc(count ? count * size : 1);
    if (!memory) fail("out of memory");
    return memory;
}

static double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* The data */

union bits {
    float real;
    uint32_t word;
};

static float widen(uint16_t narrow) { return (union bits){.word = (uint32_t)narrow << 16}.real; }

static uint16_t round_to_bf16(float wide) {
    uint32_t word = (union bits){.real = wide}.word;
    return (uint16_t)((word + 0x7fff + (word >> 16 & 1)) >> 16);
}

/* The MPI standard has no bf16. This is what a user would write, and the compiler vectorises it. */
static void add_bf16(void *from, void *to, int *len, MPI_Datatype *type) {
    (void)type;
    const uint16_t *restrict addend = from;
    uint16_t *restrict sum = to;
    for (int index = 0, end = *len; index < end; index++) {
        sum[index] = round_to_bf16(widen(sum[index]) + widen(addend[index]));
    }
}

static bool reduces(enum collective collective) { return collective <= REDUCE_SCATTER; }

static uint32_t digit(uint32_t seed, uint32_t of_rank, uint32_t index) {
    const uint32_t odd = 0x9e3779b9;
    uint32_t mixed = ((seed << 28) ^ (of_rank << 10) ^ index) * odd;
    return (((mixed ^ (mixed >> 15)) * odd) >> 16) % 7 + 1;
}

/* One period, from index `start` on, of the sum of the data of the ranks `first` to `last`. */
static struct pattern make_pattern(const struct trial *trial, uint32_t seed, int first, int last,
                                   size_t start) {
    struct pattern pattern;
    for (size_t index = 0; index < PERIOD; index++) {
        uint32_t digits = 0;
        for (int from = first; from <= last; from++) {
            digits += digit(seed, (uint32_t)from, (uint32_t)((start + index) % PERIOD));
        }
        float wide = (float)digits;
        uint16_t narrow = round_to_bf16(wide);
        const void *value = trial->width == sizeof wide ? (void *)&wide : (void *)&narrow;
        memcpy(pattern.bytes + index * trial->width, value, trial->width);
    }
    return pattern;
}

static size_t period_within(size_t left) { return left < PERIOD ? left : PERIOD; }

static void fill(const struct trial *trial, const struct pattern *pattern) {
    for (size_t at = 0; at < trial->in.len; at += PERIOD) {
        size_t len = period_within(trial->in.len - at);
        memcpy(trial->input + at * trial->width, pattern->bytes, len * trial->width);
    }
}

/* Reads a byte of each cache line, which brings all of the output to this core. */
static void read_output(const struct trial *trial) {
    const volatile char *output = trial->output;
    for (size_t at = 0; at < trial->out.len * trial->width; at += LINE_BYTES) (void)output[at];
}

/* The call */

static struct trial make_trial(const struct options *options, enum collective kind, size_t bytes) {
    struct trial trial = {
        .collective = kind,
        .in_place = !options->out_of_place && kind != SEND_RECV,
        .width = options->is_bf16 ? sizeof(uint16_t) : sizeof(float),
        .type = options->is_bf16 ? MPI_UINT16_T : MPI_FLOAT,
        .sum = options->is_bf16 ? bf16_sum : MPI_SUM,
    };
    size_t blocks = kind >= REDUCE_SCATTER && kind <= ALL_TO_ALL ? (size_t)ranks : 1;
    trial.block_len = bytes / trial.width / blocks;
    if (trial.block_len == 0 && bytes > 0) trial.block_len = 1;
    trial.len = trial.block_len * blocks;
    if (trial.len > INT32_MAX) fail("the size is too large for an MPI count");

    const struct range all = {0, trial.len}, own = {(size_t)rank * trial.block_len, trial.block_len};
    bool is_root = rank == ROOT;
    trial.in = kind == ALL_GATHER || kind == GATHER || (kind == SCATTER && !is_root) ? own : all;
    trial.out = kind == REDUCE_SCATTER || kind == SCATTER || (kind == GATHER && !is_root) ? own : all;
    if (trial.in_place) {
        trial.whole = allocate(trial.len, trial.width);
        trial.input = trial.whole + trial.in.start * trial.width;
        /* MPI leaves a reduce-scatter's result at the front. */
        trial.output = trial.whole + (kind == REDUCE_SCATTER ? 0 : trial.out.start * trial.width);
    } else {
        trial.input = allocate(trial.in.len, trial.width);
        trial.output = allocate(trial.out.len, trial.width);
    }
    return trial;
}

static void free_trial(const struct trial *trial) {
    free(trial->in_place ? trial->whole : trial->input);
    if (!trial->in_place) free(trial->output);
}

static void call(const struct trial *trial) {
    const int root = ROOT;
    const MPI_Comm world = MPI_COMM_WORLD;
    const MPI_Datatype type = trial->type;
    const int count = (int)trial->block_len;
    const int next = rank + 1 == ranks ? 0 : rank + 1, previous = rank == 0 ? ranks - 1 : rank - 1;
    void *input = trial->input, *output = trial->output;
    const void *source = trial->in_place ? MPI_IN_PLACE : input;
    switch (trial->collective) {
    case ALL_REDUCE:
        MPI_Allreduce(source, output, count, type, trial->sum, world);
        break;
    case REDUCE:
        if (rank == root) MPI_Reduce(source, output, count, type, trial->sum, root, world);
        else MPI_Reduce(input, NULL, count, type, trial->sum, root, world);
        break;
    case REDUCE_SCATTER:
        MPI_Reduce_scatter_block(source, output, count, type, trial->sum, world);
        break;
    case ALL_GATHER:
        MPI_Allgather(source, count, type, output, count, type, world);
        break;
    case GATHER:
        if (rank == root) MPI_Gather(source, count, type, output, count, type, root, world);
        else MPI_Gather(input, count, type, NULL, count, type, root, world);
        break;
    case SCATTER:
        if (rank == root && trial->in_place) output = MPI_IN_PLACE;
        MPI_Scatter(rank == root ? input : NULL, count, type, output, count, type, root, world);
        break;
    case ALL_TO_ALL:
        MPI_Alltoall(source, count, type, output, count, type, world);
        break;
    case BROADCAST:
        /* MPI has only one buffer here, so the root copies, once the others have their data. */
        MPI_Bcast(rank == root ? input : output, count, type, root, world);
        if (rank == root && !trial->in_place) memcpy(output, input, trial->len * trial->width);
        break;
    case SEND_RECV:
        if (rank % 2 == 0) MPI_Send(input, count, type, next, TAG, world);
        MPI_Recv(output, count, type, previous, TAG, world, MPI_STATUS_IGNORE);
        if (rank % 2 == 1) MPI_Send(input, count, type, next, TAG, world);
        break;
    default:
        MPI_Barrier(world);
    }
}

/* Makes `calls` calls, each on fresh data. */
static struct batch batch(const struct trial *trial, const struct pattern *pattern, uint64_t calls) {
    double timed = 0, batch_start = now_seconds();
    for (uint64_t made = 0; made < calls; made++) {
        fill(trial, pattern);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = now_seconds();
        call(trial);
        timed += now_seconds() - start;
        MPI_Barrier(MPI_COMM_WORLD);
        read_output(trial);
    }
    double seconds[] = {timed, now_seconds() - batch_start};
    MPI_Allreduce(MPI_IN_PLACE, seconds, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return (struct batch){seconds[0], seconds[1]};
}

/* The checks */

static void compare(const struct trial *trial, struct range part, struct pattern expected) {
    for (size_t at = 0; at < part.len; at += PERIOD) {
        const char *found = trial->output + (part.start + at) * trial->width;
        if (memcmp(found, expected.bytes, period_within(part.len - at) * trial->width)) {
            fail("wrong result");
        }
    }
}

static void checked_call(const struct trial *trial, uint32_t seed) {
    const enum collective kind = trial->collective;
    const struct pattern own = make_pattern(trial, seed, rank, rank, trial->in.start);
    const struct range all = {0, trial->out.len};
    memset(trial->output, 0, trial->out.len * trial->width);
    batch(trial, &own, 1);

    if ((kind == REDUCE || kind == GATHER) && rank != ROOT) return;
    if (reduces(kind)) {
        compare(trial, all, make_pattern(trial, seed, 0, ranks - 1, trial->out.start));
    } else if (kind == ALL_GATHER || kind == GATHER || kind == ALL_TO_ALL) {
        for (int from = 0; from < ranks; from++) {
            struct range block = {(size_t)from * trial->block_len, trial->block_len};
            size_t start = kind == ALL_TO_ALL ? (size_t)rank * trial->block_len : block.start;
            compare(trial, block, make_pattern(trial, seed, from, from, start));
        }
    } else {
        int from = kind == SEND_RECV ? (rank + ranks - 1) % ranks : ROOT;
        compare(trial, all, make_pattern(trial, seed, from, from, trial->out.start));
    }
}

/* The timing */

static int compare_timed(const void *left, const void *right) {
    double a = ((const struct batch *)left)->timed, b = ((const struct batch *)right)->timed;
    return (a > b) - (a < b);
}

static double median_us(const struct trial *trial, double duration) {
    const struct pattern own = make_pattern(trial, 0, rank, rank, trial->in.start);
    size_t most = (size_t)(duration / MIN_BATCH_SECONDS) + 1 + WARM_UP_BATCHES + MIN_BATCHES;
    struct batch *all = allocate(most, sizeof *all);

    uint64_t calls = 1;
    size_t made = 0, skipped = 0;
    for (bool is_long = true, is_done = false; !is_done;) {
        struct batch last = batch(trial, &own, calls);
        is_long = is_long && last.elapsed >= LONG_BATCH_SECONDS;
        if (last.elapsed < MIN_BATCH_SECONDS) {
            calls *= 2;
            made = 0;
            continue;
        }
        all[made++] = last;
        skipped = is_long ? 0 : WARM_UP_BATCHES;
        double total = 0;
        for (size_t index = skipped; index < made; index++) total += all[index].elapsed;
        is_done = made >= skipped + (is_long ? MIN_LONG_BATCHES : MIN_BATCHES) && total >= duration;
    }

    struct batch *counted = all + skipped;
    size_t batches = made - skipped;
    qsort(counted, batches, sizeof *counted, compare_timed);
    double median = (counted[(batches - 1) / 2].timed + counted[batches / 2].timed) / 2;
    free(all);
    return median * 1e6 / (double)calls;
}

/* The command line */

static void measure(const struct options *options, enum collective kind, size_t size) {
    struct trial trial = make_trial(options, kind, size);
    checked_call(&trial, 0);
    double us = median_us(&trial, options->duration);
    checked_call(&trial, 1);
    free_trial(&trial);
    /* Several jobs are alive at once, so none keeps its scratch memory beyond a measurement. */
    malloc_trim(0);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank != 0) return;
    printf(options->as_json ? "{\"collective\": \"%s\", \"bytes\": %zu, \"median_us\": %.6f}\n"
                            : "%-16s%12zu B%16.3f us\n",
           NAMES[kind], trial.len * trial.width, us);
    fflush(stdout);
}

/* Reads a size such as `16K`, and moves `text` past it and its comma. */
static size_t take_size(char **text) {
    char *end;
    size_t size = strtoull(*text, &end, 10);
    if (end == *text) fail("a size is a number, perhaps with K, M or G");
    const char *units = "KMG", *unit = *end ? strchr(units, *end) : NULL;
    if (unit) size <<= 10 * (unit - units + 1), end++;
    *text = end + (*end == ',');
    return size;
}

static struct options parse(int argc, char **argv) {
    static const struct option known[] = {
        {"sizes", required_argument, NULL, 's'},    {"dtype", required_argument, NULL, 't'},
        {"duration", required_argument, NULL, 'd'}, {"out-of-place", no_argument, NULL, 'o'},
        {"json", no_argument, NULL, 'j'},           {NULL, 0, NULL, 0},
    };
    struct options options = {"all-reduce", "8,1K,16K,256K,1M,4M,25M,256M", .duration = 0.2};
    optind = 0;
    for (int letter; (letter = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        if (letter == 's') options.sizes = optarg;
        else if (letter == 'd') options.duration = strtod(optarg, NULL);
        else if (letter == 'o') options.out_of_place = true;
        else if (letter == 'j') options.as_json = true;
        else if (letter == 't' && !strcmp(optarg, "f32")) options.is_bf16 = false;
        else if (letter == 't' && !strcmp(optarg, "bf16")) options.is_bf16 = true;
        else fail("bad option: the top of mpi_driver.c has the usage");
    }
    if (!(options.duration >= 0)) fail("--duration must not be negative");
    if (optind < argc) options.collectives = argv[optind];
    return options;
}

static void sweep(int argc, char **argv) {
    const struct options options = parse(argc, argv);
    char *names = strdup(options.collectives);
    for (char *rest = names, *name; (name = strsep(&rest, ","));) {
        enum collective kind = 0;
        while (kind < COLLECTIVES && strcmp(name, NAMES[kind])) kind++;
        if (kind == COLLECTIVES) fail("no such collective");
        for (char *sizes = kind == BARRIER ? "0" : options.sizes; *sizes;) {
            measure(&options, kind, take_size(&sizes));
        }
    }
    free(names);
}

static void serve(const char *folder) {
    char path[4096], line[4096];
    snprintf(path, sizeof path, "%s/%d", folder, rank);
    FILE *requests = fopen(path, "r");
    if (!requests) fail("cannot open the pipe of requests");
    while (fgets(line, sizeof line, requests)) {
        char *words[MAX_WORDS + 1] = {"driver"};
        int count = 1;
        while (count < MAX_WORDS && (words[count] = strtok(count == 1 ? line : NULL, " \n"))) count++;
        sweep(count, words);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Op_create(add_bf16, true, &bf16_sum);
    if (argc == 3 && !strcmp(argv[1], "--serve")) serve(argv[2]);
    else sweep(argc, argv);
    MPI_Op_free(&bf16_sum);
    MPI_Finalize();
    return 0;
}
