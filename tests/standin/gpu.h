// What the stand-ins share: a stream is a thread, and a kernel is a function that it runs.
#pragma once
#include <functional>

struct Stream;
struct Event;

// False if the stream is being captured: the kernel then runs at each replay.
bool launch(Stream* stream, std::function<void()> kernel);

extern "C" {
int cuCtxPushCurrent_v2(void* context);
int cuCtxPopCurrent_v2(void** context);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuEventCreate(Event** event, unsigned flags);
int cuEventDestroy_v2(Event* event);
int cuEventQuery(Event* event);
int cuEventRecord(Event* event, Stream* stream);
int cuStreamCreate(Stream** stream, unsigned flags);
int cuStreamIsCapturing(Stream* stream, int* status);
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags);
int cuThreadExchangeStreamCaptureMode(int* mode);
void standinSynchronize(Stream* stream);
Stream* standinCurrentStream();

struct Comm;
struct UniqueId { char text[128]; };
int ncclGetUniqueId(UniqueId* id);
int ncclCommInitRankConfig(Comm** comm, int size, UniqueId id, int rank, void* config);
int ncclCommAbort(Comm* comm);
int ncclCommGetAsyncError(Comm* comm, int* status);
int ncclGroupStart();
int ncclGroupEnd();
int ncclAllReduce(const void*, void*, size_t count, int dtype, int op, Comm*, Stream*);
int ncclAllGather(const void*, void*, size_t count, int dtype, Comm*, Stream*);
int ncclBroadcast(const void*, void*, size_t count, int dtype, int root, Comm*, Stream*);
int ncclSend(const void*, size_t count, int dtype, int peer, Comm*, Stream*);
int ncclRecv(void*, size_t count, int dtype, int peer, Comm*, Stream*);
}
