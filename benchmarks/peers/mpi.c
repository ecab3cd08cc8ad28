// Times an in-place float32 MPI_Allreduce at each size, in bytes, on the command line.
#include <mpi.h>

#include "timing.h"

int main(int argc, char **argv) {
  int rank, ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks < 2) {
    fprintf(stderr, "the launcher does not belong to this MPI\n");
    return 1;
  }
  while (*++argv) {
    long bytes = atol(*argv), count = bytes / sizeof(float);
    float *data = malloc(bytes);
    double times[MOST_CALLS];
    for (int call = 0; call < calls_for(bytes); call++) {
      refill(data, count, rank);
      MPI_Barrier(MPI_COMM_WORLD);
      times[call] = -microseconds();
      MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      times[call] += microseconds();
    }
    check(data, count, ranks);
    if (rank == 0) report(bytes, times, calls_for(bytes));
    free(data);
  }
  return MPI_Finalize();
}
