// A job in C that knows nothing of rankwatch: ranks SCENARIO SIZE [LAUNCHER'S RANK AND SIZE NAMES]
// It forks its ranks, or is the one that ONLY_RANK names. The last rank is the culprit.
#include <cuda_runtime_api.h>
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define OK(call)                                             \
  do {                                                       \
    const int status = (call);                               \
    if (status) printf("%s: %d\n", #call, status), exit(70); \
  } while (0)

int rigHold(cudaStream_t stream);

enum { COUNT = 1024 };
static const char* scenario;
static int rank, size;
static ncclComm_t world;
static cudaStream_t stream;
static float *data, *other;

static int is(const char* name) { return strcmp(scenario, name) == 0; }
static void synchronize(void) { OK(cudaStreamSynchronize(stream)); }

static void all_reduce(ncclComm_t communicator, size_t count) {
  OK(ncclAllReduce(data, data, count, ncclFloat32, ncclSum, communicator, stream));
}

static void exchange(ncclComm_t communicator, int to, int from) {
  OK(ncclGroupStart());
  OK(ncclSend(data, 8, ncclFloat32, to, communicator, stream));
  OK(ncclRecv(other, 8, ncclFloat32, from, communicator, stream));
  OK(ncclGroupEnd());
}

// The first and the last rank, numbered in reverse.
static ncclComm_t split_ends(void) {
  ncclComm_t ends = NULL;
  const int color = rank == 0 || rank == size - 1 ? 0 : NCCL_SPLIT_NOCOLOR;
  OK(ncclCommSplit(world, color, -rank, &ends, NULL));
  return ends;
}

static cudaGraphExec_t capture(void) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  OK(ncclBroadcast(data, data, 4, ncclFloat32, 0, world, stream));
  all_reduce(world, 16);
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  OK(cudaGraphDestroy(graph));
  return executable;
}

static void every_call(void) {
  OK(ncclBroadcast(data, data, 10, ncclFloat32, 1, world, stream));
  OK(ncclReduce(data, data, 11, ncclFloat32, ncclSum, 0, world, stream));
  OK(ncclAllGather(data, other, 12, ncclInt32, world, stream));
  OK(ncclReduceScatter(data, other, 13, ncclFloat32, ncclSum, world, stream));
  exchange(world, (rank + 1) % size, (rank + size - 1) % size);
  synchronize();
  ncclComm_t ends = split_ends();
  if (ends) {
    exchange(ends, rank == 0 ? 0 : 1, rank == 0 ? 0 : 1);
    synchronize();
    OK(ncclCommDestroy(ends));
  }
  cudaGraphExec_t graph = capture();
  for (int replay = 0; replay < 2; ++replay) OK(cudaGraphLaunch(graph, stream));
  synchronize();
  OK(cudaGraphExecDestroy(graph));
}

static void run(void) {
  const int is_last = rank == size - 1;
  data[0] = rank + 1;
  all_reduce(world, COUNT);
  synchronize();
  printf("rank %d has %g\n", rank, data[0]);
  if (is("every_call")) return every_call();
  if (is("straggler") || is("loop")) {
    for (;;) {
      usleep(is_last && is("straggler") ? 150000 : 20000);
      all_reduce(world, COUNT);
      synchronize();
    }
  }
  for (int call = 1; is("bursts") && call <= 600; ++call) {
    all_reduce(world, 8);
    if (call % 50 == 0) synchronize();
  }
  if (is("deadlock")) {
    ncclComm_t ends = split_ends();
    if (ends) all_reduce(ends, COUNT), synchronize();
    all_reduce(is_last ? ends : world, COUNT);
  }
  if (is("all_to_all")) {
    OK(ncclAlltoAll(data, other, 8, ncclFloat32, world, stream));
    synchronize();
  }
  if (is("replay") || is("mixed_replay")) {
    cudaGraphExec_t graph = capture();
    for (int step = 0; step < 3; ++step) {
      if (is_last && step == 2) pause();
      OK(cudaGraphLaunch(graph, stream));
      if (is("mixed_replay")) all_reduce(world, COUNT);
      synchronize();
    }
  }
  if (is_last && (is("stall") || is("all_to_all"))) pause();
  if (is_last && is("hung_kernel")) {
    OK(rigHold(stream));
    synchronize();
  }
  if (is_last && is("killed")) sleep(1), raise(SIGKILL);
  if (is_last && is("mismatch")) {
    OK(ncclAllGather(data, other, COUNT, ncclFloat32, world, stream));
  } else if (!is("deadlock")) {
    all_reduce(world, COUNT);
  }
  synchronize();
  if (is("mismatch")) pause();  // the rig's kernels may run on where real ones hang
}

static ncclUniqueId share_id(void) {
  ncclUniqueId id;
  FILE* file;
  if (rank == 0) {
    OK(ncclGetUniqueId(&id));
    OK(!(file = fopen("id.new", "w")) || fwrite(&id, sizeof id, 1, file) != 1 || fclose(file));
    OK(rename("id.new", "id"));
  } else {
    while (!(file = fopen("id", "r"))) usleep(10000);
    OK(fread(&id, sizeof id, 1, file) != 1);
  }
  return id;
}

// One thread drives two devices, as JAX does.
static int run_in_one_process(void) {
  ncclComm_t members[2];
  cudaStream_t streams[2];
  float* buffers[2];
  OK(ncclCommInitAll(members, 2, NULL));
  for (int device = 0; device < 2; ++device) {
    OK(cudaSetDevice(device));
    OK(cudaStreamCreateWithFlags(&streams[device], cudaStreamNonBlocking));
    OK(cudaMalloc((void**)&buffers[device], COUNT * sizeof(float)));
  }
  OK(ncclGroupStart());
  for (int device = 0; device < 2; ++device) {
    data = buffers[device], stream = streams[device];
    all_reduce(members[device], COUNT);
  }
  OK(ncclGroupEnd());
  for (int device = 0; device < 2; ++device) OK(cudaStreamSynchronize(streams[device]));
  for (int device = 0; device < 2; ++device) OK(ncclCommDestroy(members[device]));
  return 0;
}

int main(int count, char** words) {
  setlinebuf(stdout);
  scenario = words[1];
  size = atoi(words[2]);
  if (is("one_process")) return run_in_one_process();
  if (getenv("ONLY_RANK")) {
    rank = atoi(getenv("ONLY_RANK"));
  } else {
    while (rank < size && fork()) ++rank;
    if (rank == size) {
      int status, worst = 0;
      while (wait(&status) > 0) worst |= status;
      return worst != 0;
    }
  }
  if (count > 4) {
    char text[16];
    snprintf(text, sizeof text, "%d", rank);
    OK(setenv(words[3], text, 1) || setenv(words[4], words[2], 1));
  }
  OK(cudaSetDevice(rank));
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  OK(cudaMalloc((void**)&data, size * COUNT * sizeof *data));  // on the rig, the host can read it
  OK(cudaMalloc((void**)&other, size * COUNT * sizeof *other));
  OK(ncclCommInitRank(&world, size, share_id(), rank));
  run();
  OK(ncclCommDestroy(world));
  printf("rank %d is done\n", rank);
  return 0;
}
