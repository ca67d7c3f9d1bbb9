// A double of the CUDA driver: stream order, late completion, contexts, graph capture and error
// codes, as cuda.h describes them. It has no call that synchronises, but for the tests' own.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "gpu.h"

using Clock = std::chrono::steady_clock;
enum { INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_READY = 600, ILLEGAL_ADDRESS = 700 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURED_EVENT = 907 };

struct Stream {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;
  std::vector<std::function<void()>> graph;
  std::atomic<bool> capturing{false};
  Stream() { std::thread([this] { run(); }).detach(); }
  void run();
};

struct Mark {
  std::atomic<bool> passed{false};
  bool captured = false;
  Clock::time_point when;
};

struct Event {
  std::shared_ptr<Mark> mark;  // of its latest record
};

static std::atomic<int> fault, live_events, captures, holds;
static std::atomic<bool> capture_is_broken, driver_is_blocked;
static thread_local int capture_mode;  // 0 is global
static thread_local std::vector<void*> contexts;
static thread_local Stream* current_stream;
static int primary_context;

static Stream* resolve(Stream* stream) {
  static Stream* null_stream = new Stream;
  return stream ? stream : null_stream;
}

void Stream::run() {
  for (;;) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [this] { return !queue.empty(); });
    auto kernel = std::move(queue.front());
    queue.pop_front();
    lock.unlock();
    if (!fault) kernel();
  }
}

bool launch(Stream* stream, std::function<void()> kernel) {
  stream = resolve(stream);
  std::lock_guard lock(stream->mutex);
  if (stream->capturing) {
    stream->graph.push_back(kernel);
    return false;
  }
  stream->queue.push_back(kernel);
  stream->changed.notify_one();
  return true;
}

static int trouble() { return fault ? fault.load() : contexts.empty() ? INVALID_CONTEXT : 0; }

extern "C" {
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return ordinal == 0 ? 0 : 101; }
int cuDevicePrimaryCtxRetain(void** context, int) { *context = &primary_context; return 0; }
int cuCtxGetCurrent(void** context) { *context = contexts.empty() ? nullptr : contexts.back(); return 0; }
int cuCtxPushCurrent_v2(void* context) { contexts.push_back(context); return 0; }

int cuCtxPopCurrent_v2(void** context) {
  if (contexts.empty()) return INVALID_CONTEXT;
  *context = contexts.back();
  contexts.pop_back();
  return 0;
}

int cuGetErrorName(int code, const char** name) {
  *name = code == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_OF_THE_STAND_IN";
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) { std::swap(*mode, capture_mode); return 0; }
int cuStreamIsCapturing(Stream* stream, int* status) { *status = resolve(stream)->capturing; return 0; }
int cuStreamDestroy_v2(Stream*) { return trouble(); }

int cuStreamCreate(Stream** stream, unsigned) {
  if (int code = trouble()) return code;
  *stream = new Stream;
  return 0;
}

int cuEventCreate(Event** event, unsigned) {
  if (int code = trouble()) return code;
  *event = new Event;
  ++live_events;
  return 0;
}

int cuEventDestroy_v2(Event* event) {
  delete event;
  --live_events;
  return fault;
}

int cuEventRecord(Event* event, Stream* stream) {
  if (int code = trouble()) return code;
  auto mark = event->mark = std::make_shared<Mark>();
  mark->captured = !launch(stream, [mark] { mark->when = Clock::now(); mark->passed = true; });
  return 0;
}

int cuEventQuery(Event* event) {
  while (driver_is_blocked) usleep(1000);
  if (fault) return fault;
  if (event->mark && event->mark->captured) return capture_is_broken = true, CAPTURED_EVENT;
  if (captures && capture_mode == 0) return capture_is_broken = true, CAPTURE_UNSUPPORTED;
  return !event->mark || event->mark->passed ? 0 : NOT_READY;
}

int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  if (!start->mark || !end->mark) return INVALID_HANDLE;
  for (Event* event : {start, end})
    if (int code = cuEventQuery(event)) return code;
  *milliseconds = std::chrono::duration<float, std::milli>(end->mark->when - start->mark->when).count();
  return 0;
}

int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  if (fault) return fault;
  if (auto mark = event->mark) launch(stream, [mark] { while (!mark->passed) usleep(50); });
  return 0;
}

// The tests' controls.
void standinWork(Stream* stream, int milliseconds) { launch(stream, [=] { usleep(milliseconds * 1000); }); }
void standinHold(Stream* stream) { holds = 1; launch(stream, [] { while (holds) usleep(200); }); }
void standinLetGo() { holds = 0; }
void standinFault(int code) { fault = code; }
void standinBlockDriver(int blocked) { driver_is_blocked = blocked; }
int standinLiveEvents() { return live_events; }
Stream* standinNewStream() { return new Stream; }
Stream* standinCurrentStream() { return current_stream; }

// In place of libtorch_cuda's, for the native hook.
extern "C" int aoti_torch_get_current_cuda_stream(int, Stream** stream) { return *stream = current_stream, 0; }
void standinUseStream(Stream* stream) { current_stream = stream; }
void standinReplay(Stream* stream) { for (auto& kernel : stream->graph) launch(stream, kernel); }

void standinSynchronize(Stream* stream) {
  auto passed = std::make_shared<std::atomic<bool>>(false);
  launch(stream, [passed] { *passed = true; });
  while (!*passed && !fault) usleep(50);
}

void standinBeginCapture(Stream* stream) {  // in global mode, as PyTorch captures
  capture_is_broken = false;
  stream->graph.clear();
  stream->capturing = true;
  ++captures;
}

int standinEndCapture(Stream* stream) {
  --captures;
  stream->capturing = false;
  return capture_is_broken ? CAPTURE_INVALIDATED : 0;
}
}
