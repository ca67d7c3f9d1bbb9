// The driver's API, as far as PyTorch, NCCL and rankwatch use it.
#include <cstdio>
#include <cstring>

#include "device.h"

namespace rig {
namespace {

// A context's handle is the address of its device's flag.
using Context = std::atomic<bool>*;

int check_context() {
  if (const int fault = process.fault) return fault;
  return context_stack().empty() ? INVALID_CONTEXT : SUCCESS;
}

// The default stream is the current context's, so it needs one.
int check_stream(Stream* stream) { return resolve(stream) == stream ? SUCCESS : check_context(); }

bool is_context(Context context) {
  return context >= process.is_active && context < process.is_active + MAX_DEVICES;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return check_device(0); }
int cuLogsRegisterCallback() { return SUCCESS; }
int cuLogsUnregisterCallback() { return SUCCESS; }

int cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION_NUMBER;
  return SUCCESS;
}

int cuGetErrorName(int code, const char** name) {
  const ErrorText* text = error_text(code);
  *name = text ? text->driver_name : nullptr;
  return text ? SUCCESS : INVALID_VALUE;
}

int cuGetErrorString(int code, const char** description) {
  const ErrorText* text = error_text(code);
  *description = text ? text->description : nullptr;
  return text ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGetCount(int* count) {
  *count = device_count();
  return SUCCESS;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return check_device(ordinal);
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = device_attribute(attribute);
  return check_device(device);
}

int cuDeviceGetUuid(char uuid[16], int device) {
  if (const int status = check_device(device)) return status;
  memset(uuid, 0, 16);
  uuid[0] = physical_device(device) + 1;
  return SUCCESS;
}

int cuDeviceGetUuid_v2(char uuid[16], int device) { return cuDeviceGetUuid(uuid, device); }

int cuDeviceGetPCIBusId(char* id, int length, int device) {
  if (const int status = check_device(device)) return status;
  snprintf(id, length, "0000:%02X:00.0", FIRST_PCI_BUS + physical_device(device));
  return SUCCESS;
}

int cuMemGetAllocationGranularity(size_t* bytes, const void*, int) {
  *bytes = 2 << 20;
  return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  const Metered call;
  if (const int status = check_device(device)) return status;
  *flags = 0;
  *is_active = process.is_active[device];
  return SUCCESS;
}

int cuDevicePrimaryCtxRetain(Context* context, int device) {
  if (const int status = check_device(device)) return status;
  process.is_active[device] = true;
  *context = &process.is_active[device];
  return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return check_device(device); }

int cuCtxGetCurrent(Context* context) {
  const Metered call;
  *context = context_stack().empty() ? nullptr : &process.is_active[current_device()];
  return SUCCESS;
}

int cuCtxGetDevice(int* device) {
  *device = current_device();
  return context_stack().empty() ? INVALID_CONTEXT : SUCCESS;
}

int cuCtxPushCurrent_v2(Context context) {
  const Metered call;
  if (!is_context(context)) return INVALID_CONTEXT;
  context_stack().push_back(context - process.is_active);
  return SUCCESS;
}

int cuCtxPopCurrent_v2(Context* context) {
  const Metered call;
  if (context_stack().empty()) return INVALID_CONTEXT;
  if (context) *context = &process.is_active[current_device()];
  context_stack().pop_back();
  return SUCCESS;
}

int cuCtxSetCurrent(Context context) {
  if (context && !is_context(context)) return INVALID_CONTEXT;
  if (!context_stack().empty()) context_stack().pop_back();
  if (context) context_stack().push_back(context - process.is_active);
  return SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  const Metered call;
  *mode = exchange_capture_mode(*mode);
  return SUCCESS;
}

int cuStreamCreate(Stream** stream, unsigned) {
  if (const int status = check_context()) return status;
  *stream = create_stream(0);
  return SUCCESS;
}

int cuStreamDestroy_v2(Stream* stream) {
  if (const int status = check_context()) return status;
  if (resolve(stream) != stream) return INVALID_HANDLE;
  destroy_stream(stream);
  return SUCCESS;
}

int cuStreamIsCapturing(Stream* stream, int* status) {
  const Metered call;
  *status = capture_status(stream);
  return SUCCESS;
}

int cuStreamGetCaptureInfo_v2(Stream* stream, int* status, uint64_t* id, Graph** graph,
                              void** dependencies, size_t* dependency_count) {
  const Metered call;
  Graph* captured = capture_of(stream);
  *status = capture_status(stream);
  if (id) *id = captured ? captured->id : 0;
  if (graph) *graph = captured;
  if (dependencies) *dependencies = nullptr;
  if (dependency_count) *dependency_count = 0;
  return SUCCESS;
}

int cuStreamQuery(Stream* stream) {
  const Metered call;
  if (const int status = check_stream(stream)) return status;
  process.controls.wait([] { return !process.queries_are_blocked; });
  return query_stream(stream);
}

int cuStreamSynchronize(Stream* stream) {
  if (const int status = check_stream(stream)) return status;
  return synchronize_stream(stream);
}

int cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
  const Metered call;
  if (const int status = check_stream(stream)) return status;
  return wait_for_event(stream, event, flags);
}

int cuEventCreate(Event** event, unsigned flags) {
  const Metered call;
  if (const int status = check_context()) return status;
  *event = create_event(flags);
  return SUCCESS;
}

int cuEventDestroy_v2(Event* event) {
  const Metered call;
  return destroy_event(event);
}

int cuEventRecordWithFlags(Event* event, Stream* stream, unsigned flags) {
  const Metered call;
  if (const int status = check_context()) return status;
  return record_event(event, stream, flags);
}

int cuEventRecord(Event* event, Stream* stream) { return cuEventRecordWithFlags(event, stream, 0); }

int cuEventQuery(Event* event) {
  const Metered call;
  return query_event(event);
}

int cuEventElapsedTime(float* duration_ms, Event* start, Event* end) {
  const Metered call;
  return elapsed_ms(duration_ms, start, end);
}

}  // extern "C"
}  // namespace rig
