// Times the least that a two-process allreduce can do: meet, add one half of two shared buffers into both, and meet.
// It checks nothing about the other process and never sleeps.
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "timing.h"

enum { HUGE_PAGE = 2 << 20, COLLAPSE = 25 /* MADV_COLLAPSE, which older headers lack */ };

struct counter { _Alignas(128) atomic_long meetings; };

// Huge pages, where the kernel grants them, as for Lockstep's Alloc.
static void *map_shared(long bytes) {
  bytes = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  char *memory = mmap(aligned_alloc(HUGE_PAGE, bytes), bytes, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED | MAP_POPULATE, -1, 0);
  if (memory == MAP_FAILED) {
    perror("mmap");
    exit(1);
  }
  madvise(memory, bytes, COLLAPSE);
  return memory;
}

static void meet(struct counter *own, struct counter *other) {
  for (long reached = atomic_fetch_add(&own->meetings, 1) + 1; atomic_load(&other->meetings) < reached;) {}
}

static void add_into_both(float *restrict x, float *restrict y, long count) {
  for (long i = 0; i < count; i++) y[i] = x[i] += y[i];
}

int main(int argc, char **argv) {
  long largest = 0;
  for (int arg = 1; arg < argc; arg++) largest = atol(argv[arg]) > largest ? atol(argv[arg]) : largest;
  float *buffers[] = {map_shared(largest), map_shared(largest)};
  struct counter *counters = map_shared(2 * sizeof *counters);
  int rank = fork() ? 0 : 1, status = 0;
  struct counter *own = &counters[rank], *other = &counters[1 - rank];
  while (*++argv) {
    long bytes = atol(*argv), count = bytes / sizeof(float), from = rank * (count / 2);
    double times[MOST_CALLS];
    for (int call = 0; call < calls_for(bytes); call++) {
      refill(buffers[rank], count, rank);
      meet(own, other);
      times[call] = -microseconds();
      meet(own, other);
      add_into_both(buffers[0] + from, buffers[1] + from, count / 2);
      meet(own, other);
      times[call] += microseconds();
    }
    check(buffers[rank], count, 2);
    if (rank == 0) report(bytes, times, calls_for(bytes));
  }
  if (rank == 0) wait(&status);
  return status != 0;
}
