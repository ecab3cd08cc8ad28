// The method that every allreduce contender follows: refill, barrier, time one call; report the median.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WARM_UP = 3, MOST_CALLS = 2000 };

static int calls_for(long bytes) {
  long calls = (1L << 28) / bytes;
  return calls < 11 ? 11 : calls > MOST_CALLS ? MOST_CALLS : (int)calls;
}

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec * 1e-3;
}

static void refill(float *data, long count, int rank) {
  for (long i = 0; i < count; i++) data[i] = (float)((i & 1023) + rank);
}

static void check(const float *data, long count, int ranks) {
  for (long i = 0; i < count; i++) {
    if (data[i] != (float)(ranks * (i & 1023) + ranks * (ranks - 1) / 2)) {
      fprintf(stderr, "wrong sum at element %ld of %ld\n", i, count);
      exit(1);
    }
  }
}

static int by_value(const void *a, const void *b) {
  double difference = *(const double *)a - *(const double *)b;
  return (difference > 0) - (difference < 0);
}

static void report(long bytes, double *times, int calls) {
  qsort(times + WARM_UP, calls - WARM_UP, sizeof *times, by_value);
  printf("%ld %.3f\n", bytes, times[WARM_UP + (calls - WARM_UP) / 2]);
}
