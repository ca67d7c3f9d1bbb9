// A stand-in libnccl.so.2, which moves real data between processes over local sockets.
// As in NCCL, a call only enqueues a kernel, but the first collective blocks while it connects.
// A kernel whose peer is absent spins until it is aborted, and a lost peer is an asynchronous error.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <vector>

#include "gpu.h"

enum { INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6, MADE_UP_VERSION = 29999 };
enum { SUM, PROD, MAX, MIN, AVG };
enum { COLLECTIVES, MESSAGES, CHANNELS };
static const size_t WIDTH[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct Comm {
  int rank, size;
  std::vector<int> sockets[CHANNELS];
  bool connected = false;
  std::atomic<bool> aborted{false};
  std::atomic<int> error{0}, launched{0}, finished{0};
};

struct Piece { bool sends; int peer; char* data; size_t bytes; };

static std::atomic<int> injected_error, aborts;
static thread_local struct { int depth; Comm* comm; Stream* stream; std::vector<Piece> pieces; } group;

// All pieces progress together; those on one socket and in one direction go in order.
static bool exchange(Comm* comm, int channel, std::vector<Piece> pieces) {
  while (!comm->aborted) {
    std::vector<pollfd> waits;
    std::vector<bool> is_taken(2 * comm->size);
    for (auto& piece : pieces) {
      if (!piece.bytes || is_taken[2 * piece.peer + piece.sends]) continue;
      is_taken[2 * piece.peer + piece.sends] = true;
      int fd = comm->sockets[channel][piece.peer];
      ssize_t moved = piece.sends ? send(fd, piece.data, piece.bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                                  : recv(fd, piece.data, piece.bytes, MSG_DONTWAIT);
      if (moved > 0) piece.data += moved, piece.bytes -= moved;
      else if (moved == 0 || errno != EAGAIN) comm->error = REMOTE_ERROR;
      if (piece.bytes) waits.push_back({fd, short(piece.sends ? POLLOUT : POLLIN), 0});
      else is_taken[2 * piece.peer + piece.sends] = false;
    }
    if (waits.empty()) return true;
    comm->error ? usleep(5000) : poll(waits.data(), waits.size(), 5);
  }
  return false;
}

// Every rank's bytes, end to end. Empty if it was aborted.
static std::vector<char> everyones(Comm* comm, const void* own, size_t bytes) {
  std::vector<char> all(comm->size * bytes);
  std::vector<Piece> pieces;
  for (int peer = 0; peer < comm->size; ++peer) {
    if (peer == comm->rank) { memcpy(&all[peer * bytes], own, bytes); continue; }
    pieces.push_back({true, peer, (char*)own, bytes});
    pieces.push_back({false, peer, &all[peer * bytes], bytes});
  }
  return exchange(comm, COLLECTIVES, pieces) ? all : std::vector<char>();
}

// One communicator's kernels run in the order of their launch, whatever their streams.
static int enqueue(Comm* comm, Stream* stream, std::function<void()> kernel) {
  int capturing;
  cuStreamIsCapturing(stream, &capturing);
  int turn = capturing ? -1 : comm->launched++;
  launch(stream, [=] {
    while (turn >= 0 && comm->finished < turn && !comm->aborted) usleep(50);
    if (!comm->aborted) kernel();
    if (turn >= 0) ++comm->finished;
  });
  return 0;
}

static int collective(Comm* comm, Stream* stream, const void* own, size_t bytes,
                      std::function<void(char*)> deliver) {
  if (!comm || (bytes && !own)) return INVALID_ARGUMENT;
  if (!bytes) return 0;
  if (!comm->connected && everyones(comm, "", 1).empty()) return REMOTE_ERROR;
  comm->connected = true;
  return enqueue(comm, stream, [=] {
    if (auto all = everyones(comm, own, bytes); !all.empty()) deliver(all.data());
  });
}

template <int FRACTION>  // float16 has 10 bits of it, and bfloat16 7; normal numbers and 0 only
struct Narrow {
  static constexpr int BIAS = (1 << (14 - FRACTION)) - 1, ONE = 1 << FRACTION;
  uint16_t bits;
  Narrow(double value) {
    int exponent, digits = nearbyint(frexp(fabs(value), &exponent) * 2 * ONE);
    bits = (value < 0) << 15 | (value ? (exponent - 1 + BIAS) * ONE + digits - ONE : 0);
  }
  operator double() const {
    int size = bits & 0x7fff;
    return (bits >> 15 ? -1 : 1) * (size ? ldexp(ONE + size % ONE, size / ONE - BIAS - FRACTION) : 0);
  }
};

template <class Stored, class Wide>
static void combine(char* all, void* out, size_t count, size_t first, size_t stride, int ranks, int op) {
  for (size_t index = 0; index < count; ++index) {
    Wide total = ((Stored*)all)[first + index];
    for (int rank = 1; rank < ranks; ++rank) {
      Wide next = ((Stored*)all)[rank * stride + first + index];
      total = op == PROD ? total * next : op == MAX ? std::max(total, next)
            : op == MIN ? std::min(total, next) : total + next;
    }
    ((Stored*)out)[index] = op == AVG ? total / ranks : total;
  }
}

static int reduce(const void* own, void* out, size_t count, size_t first, size_t stride, int dtype,
                  int op, Comm* comm, Stream* stream) {
  static void (*const BY_DTYPE[])(char*, void*, size_t, size_t, size_t, int, int) = {
      combine<int8_t, int64_t>, combine<uint8_t, int64_t>, combine<int32_t, int64_t>,
      combine<uint32_t, int64_t>, combine<int64_t, int64_t>, combine<uint64_t, uint64_t>,
      combine<Narrow<10>, double>, combine<float, double>, combine<double, double>,
      combine<Narrow<7>, double>};
  if (dtype < 0 || dtype > 9 || op < 0 || op > AVG) return INVALID_ARGUMENT;
  return collective(comm, stream, own, stride * WIDTH[dtype], [=](char* all) {
    if (out) BY_DTYPE[dtype](all, out, count, first, stride, comm->size, op);
  });
}

static int message(Piece piece, Comm* comm, Stream* stream) {
  if (!comm || piece.peer < 0 || piece.peer >= comm->size) return INVALID_ARGUMENT;
  ncclGroupStart();
  group.comm = comm, group.stream = stream;
  group.pieces.push_back(piece);
  return ncclGroupEnd();
}

static sockaddr_un address_of(const UniqueId& id, int rank) {
  sockaddr_un address{AF_UNIX, ""};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.60s-%d", id.text + 1, rank);
  return address;
}

extern "C" {
int ncclGetVersion(int* version) { *version = MADE_UP_VERSION; return 0; }
const char* ncclGetErrorString(int status) { return status == REMOTE_ERROR ? "remote process exited" : "error"; }

int ncclGetUniqueId(UniqueId* id) {
  static std::atomic<int> made;
  *id = {"\xff"};  // a real id is not text
  snprintf(id->text + 1, 60, "nccl-stand-in-%d-%ld-%d", getpid(), (long)time(nullptr), made++);
  return 0;
}

int ncclCommInitRankConfig(Comm** made, int size, UniqueId id, int rank, void*) {
  if (id.text[0] != '\xff' || rank < 0 || rank >= size) return INVALID_ARGUMENT;
  auto comm = new Comm{rank, size, {std::vector<int>(size, -1), std::vector<int>(size, -1)}};
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  auto own = address_of(id, rank);
  if (bind(listener, (sockaddr*)&own, sizeof own) || listen(listener, 64)) return INVALID_USAGE;
  for (int index = 0; index < rank * CHANNELS; ++index) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), hello[] = {rank, index % CHANNELS};
    auto theirs = address_of(id, index / CHANNELS);
    while (connect(fd, (sockaddr*)&theirs, sizeof theirs)) usleep(1000);
    send(fd, hello, sizeof hello, MSG_NOSIGNAL);
    comm->sockets[index % CHANNELS][index / CHANNELS] = fd;
  }
  for (int index = 0; index < (size - 1 - rank) * CHANNELS; ++index) {
    int fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC), hello[2];
    if (recv(fd, hello, sizeof hello, MSG_WAITALL) != sizeof hello) return REMOTE_ERROR;
    comm->sockets[hello[1]][hello[0]] = fd;
  }
  close(listener);
  *made = comm;
  return 0;
}

int ncclCommDestroy(Comm* comm) {
  while (comm->finished < comm->launched && !comm->aborted) usleep(1000);
  for (auto& sockets : comm->sockets)
    for (int fd : sockets) shutdown(fd, SHUT_RDWR);
  return 0;
}

int ncclCommAbort(Comm* comm) { ++aborts; comm->aborted = true; return ncclCommDestroy(comm); }
int ncclCommCount(Comm* comm, int* size) { *size = comm->size; return 0; }
int ncclCommCuDevice(Comm*, int* device) { *device = 0; return 0; }
int ncclCommUserRank(Comm* comm, int* rank) { *rank = comm->rank; return 0; }
int ncclCommInitAll() { return INVALID_USAGE; }
int ncclCommSplit() { return INVALID_USAGE; }

int ncclCommGetAsyncError(Comm* comm, int* status) {
  if (!comm) return INVALID_ARGUMENT;
  *status = injected_error ? injected_error : comm->error;
  return 0;
}

int ncclAllReduce(const void* own, void* out, size_t count, int dtype, int op, Comm* comm, Stream* stream) {
  return reduce(own, out, count, 0, count, dtype, op, comm, stream);
}

int ncclReduce(const void* own, void* out, size_t count, int dtype, int op, int root, Comm* comm, Stream* stream) {
  return reduce(own, comm->rank == root ? out : nullptr, count, 0, count, dtype, op, comm, stream);
}

int ncclReduceScatter(const void* own, void* out, size_t count, int dtype, int op, Comm* comm, Stream* stream) {
  return reduce(own, out, count, comm->rank * count, comm->size * count, dtype, op, comm, stream);
}

int ncclAllGather(const void* own, void* out, size_t count, int dtype, Comm* comm, Stream* stream) {
  size_t bytes = count * WIDTH[dtype];
  return collective(comm, stream, own, bytes, [=](char* all) { memcpy(out, all, comm->size * bytes); });
}

int ncclBroadcast(const void* own, void* out, size_t count, int dtype, int root, Comm* comm, Stream* stream) {
  size_t bytes = count * WIDTH[dtype];
  return collective(comm, stream, own, bytes, [=](char* all) { memcpy(out, all + root * bytes, bytes); });
}

int ncclBcast(void* data, size_t count, int dtype, int root, Comm* comm, Stream* stream) {
  return ncclBroadcast(data, data, count, dtype, root, comm, stream);
}

int ncclSend(const void* data, size_t count, int dtype, int peer, Comm* comm, Stream* stream) {
  return message({true, peer, (char*)data, count * WIDTH[dtype]}, comm, stream);
}

int ncclRecv(void* data, size_t count, int dtype, int peer, Comm* comm, Stream* stream) {
  return message({false, peer, (char*)data, count * WIDTH[dtype]}, comm, stream);
}

int ncclGroupStart() { ++group.depth; return 0; }

int ncclGroupEnd() {
  if (--group.depth || group.pieces.empty()) return 0;
  std::vector<Piece> remote, to_self[2];
  for (auto& piece : group.pieces)
    (piece.peer == group.comm->rank ? to_self[piece.sends] : remote).push_back(piece);
  group.pieces.clear();
  if (to_self[0].size() != to_self[1].size()) return INVALID_USAGE;
  return enqueue(group.comm, group.stream, [=, comm = group.comm] {
    for (size_t index = 0; index < to_self[0].size(); ++index)
      memcpy(to_self[0][index].data, to_self[1][index].data, to_self[1][index].bytes);
    exchange(comm, MESSAGES, remote);
  });
}

// The tests' controls.
void standinAsyncError(int status) { injected_error = status; }
int standinAborts() { return aborts; }
}
