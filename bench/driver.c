/* Times an MPI's f32 all-reduce sum with the data and the timing of `allfold bench`, which are
 * in values.rs and timing.rs of crates/allfold-cli/src/bench. Change them together.
 *
 * Usage: driver BYTES SECONDS in-place|out-of-place
 * Rank 0 prints one JSON object. A wrong result is a failure.
 */
#include <float.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PERIOD = 1021, DIGIT_BITS = 3, WARM_UP_BATCHES = 2, MIN_BATCHES = 5 };
static const double MIN_BATCH_SECONDS = 2e-3;

struct trial {
    int rank, ranks;
    size_t len;
    float *input, *output; /* The same buffer when in place. */
};

struct timing {
    double median_us;
    size_t batches;
    uint64_t calls_per_batch;
};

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

/* A digit from 1 to 7, in units of the smallest normal value. */
static float value(uint32_t seed, uint32_t rank, uint32_t index) {
    const uint32_t odd = 0x9e3779b9;
    uint32_t mixed = ((seed << 28) ^ (rank << 10) ^ index) * odd;
    uint32_t hash = ((mixed ^ (mixed >> 15)) * odd) >> 16;
    return (float)(hash % 7 + 1) * FLT_MIN;
}

/* One period of the sum of the data of the ranks from `first` to `last`. */
static void make_pattern(float *pattern, uint32_t seed, int first, int last) {
    for (uint32_t index = 0; index < PERIOD; index++) {
        pattern[index] = 0;
        for (int rank = first; rank <= last; rank++) {
            pattern[index] += value(seed, (uint32_t)rank, index);
        }
    }
}

static size_t bytes_of_period_at(const struct trial *trial, size_t start) {
    size_t left = trial->len - start;
    return (left < PERIOD ? left : PERIOD) * sizeof(float);
}

static void fill(const struct trial *trial, const float *pattern) {
    for (size_t start = 0; start < trial->len; start += PERIOD) {
        memcpy(trial->input + start, pattern, bytes_of_period_at(trial, start));
    }
}

/* How many calls freshly filled data lasts before it could overflow. */
static uint64_t calls_per_fill(const struct trial *trial) {
    if (trial->input != trial->output || trial->ranks == 1) return UINT64_MAX;
    int doublings_per_call = 1;
    while (1 << doublings_per_call < trial->ranks) doublings_per_call++;
    return (uint64_t)((FLT_MAX_EXP - FLT_MIN_EXP + 1 - DIGIT_BITS) / doublings_per_call);
}

static void call(const struct trial *trial) {
    const void *input = trial->input == trial->output ? MPI_IN_PLACE : trial->input;
    MPI_Allreduce(input, trial->output, (int)trial->len, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

/* Makes `calls` calls back to back, and returns the seconds that the slowest rank took. */
static double batch(const struct trial *trial, const float *pattern, uint64_t calls) {
    const uint64_t lasts = calls_per_fill(trial);
    fill(trial, pattern);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now_seconds();
    for (uint64_t made = 0, calls_left_in_data = lasts; made < calls; made++) {
        if (calls_left_in_data == 0) {
            fill(trial, pattern);
            calls_left_in_data = lasts;
        }
        call(trial);
        calls_left_in_data--;
    }
    double seconds = now_seconds() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static void checked_call(const struct trial *trial, uint32_t seed) {
    float pattern[PERIOD], expected[PERIOD];
    make_pattern(pattern, seed, trial->rank, trial->rank);
    make_pattern(expected, seed, 0, trial->ranks - 1);
    memset(trial->output, 0, trial->len * sizeof(float));
    batch(trial, pattern, 1);
    for (size_t start = 0; start < trial->len; start += PERIOD) {
        if (memcmp(trial->output + start, expected, bytes_of_period_at(trial, start))) {
            fail("wrong result");
        }
    }
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static struct timing measure(const struct trial *trial, double duration) {
    float pattern[PERIOD];
    make_pattern(pattern, 0, trial->rank, trial->rank);
    size_t most_batches = (size_t)(duration / MIN_BATCH_SECONDS) + 1 + MIN_BATCHES;
    double *times = allocate(most_batches, sizeof *times);

    uint64_t calls = 1;
    size_t warm_ups = 0, batches = 0;
    double total = 0;
    while (batches < MIN_BATCHES || total < duration) {
        double seconds = batch(trial, pattern, calls);
        if (seconds < MIN_BATCH_SECONDS) {
            calls *= 2;
            warm_ups = batches = 0;
            total = 0;
        } else if (warm_ups < WARM_UP_BATCHES) {
            warm_ups++;
        } else {
            times[batches++] = seconds;
            total += seconds;
        }
    }

    qsort(times, batches, sizeof *times, compare_doubles);
    double median = (times[(batches - 1) / 2] + times[batches / 2]) / 2;
    free(times);
    return (struct timing){median * 1e6 / (double)calls, batches, calls};
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    if (argc != 4) fail("usage: driver BYTES SECONDS in-place|out-of-place");
    struct trial trial = {.len = strtoull(argv[1], NULL, 10) / sizeof(float)};
    double duration = strtod(argv[2], NULL);
    bool in_place = strcmp(argv[3], "in-place") == 0;
    if (trial.len > INT32_MAX) fail("the size is too large for an MPI count");

    MPI_Comm_rank(MPI_COMM_WORLD, &trial.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &trial.ranks);
    trial.output = allocate(trial.len, sizeof(float));
    trial.input = in_place ? trial.output : allocate(trial.len, sizeof(float));

    checked_call(&trial, 0);
    struct timing timing = measure(&trial, duration);
    checked_call(&trial, 1);
    MPI_Barrier(MPI_COMM_WORLD);

    if (trial.rank == 0) {
        printf("{\"ranks\": %d, \"bytes\": %zu, \"median_us\": %.6f, \"batches\": %zu, "
               "\"calls_per_batch\": %llu}\n",
               trial.ranks, trial.len * sizeof(float), timing.median_us, timing.batches,
               (unsigned long long)timing.calls_per_batch);
    }
    MPI_Finalize();
    return 0;
}
