// The runtime's API: devices and errors.
#include <driver_types.h>

#include <cstring>
#include <utility>

#include "runtime.h"

namespace rig {
namespace {

constexpr size_t DEVICE_MEMORY_BYTES = size_t{16} << 30;
constexpr const char* UNKNOWN_ERROR = "unrecognized error code";
thread_local int last_error = SUCCESS;

}  // namespace

int remember(int status) {
  if (status != SUCCESS && status != NOT_READY) last_error = status;
  return status;
}

extern "C" {

int cudaPeekAtLastError() { return process.fault ? process.fault.load() : last_error; }

int cudaGetLastError() {
  const int status = cudaPeekAtLastError();
  last_error = SUCCESS;
  return status;
}

const char* cudaGetErrorName(int code) {
  return error_text(code) ? error_text(code)->runtime_name : UNKNOWN_ERROR;
}

const char* cudaGetErrorString(int code) {
  return error_text(code) ? error_text(code)->description : UNKNOWN_ERROR;
}

int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int* version) { return cuDriverGetVersion(version); }

int cudaGetDeviceCount(int* count) {
  *count = device_count();
  return remember(*count ? SUCCESS : NO_DEVICE);
}

int cudaGetDevice(int* device) {
  *device = current_device();
  return remember(check_device(*device));
}

int cudaSetDevice(int device) {
  if (const int status = check_device(device)) return remember(status);
  bind_device(device);
  return SUCCESS;
}

int cudaDeviceSynchronize() {
  const RuntimeCall call;
  return remember(synchronize_device());
}

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return remember(cuDeviceGetAttribute(value, attribute, device));
}

int cudaDeviceGetPCIBusId(char* id, int length, int device) {
  return remember(cuDeviceGetPCIBusId(id, length, device));
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return SUCCESS;
}

int cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = false;
  return SUCCESS;
}

int cudaDeviceSetLimit() { return SUCCESS; }

int cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = DEVICE_MEMORY_BYTES;
  return SUCCESS;
}

int cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp made{};
  if (const int status = cuDeviceGetUuid(made.uuid.bytes, device)) return remember(status);
  strcpy(made.name, "rankwatch's model of a GPU");
  made.pciBusID = FIRST_PCI_BUS + physical_device(device);
  made.totalGlobalMem = DEVICE_MEMORY_BYTES;
  made.major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  made.warpSize = device_attribute(cudaDevAttrWarpSize);
  made.multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount);
  made.maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  made.maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  made.sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  made.sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  made.sharedMemPerMultiprocessor = made.sharedMemPerBlockOptin;
  made.maxBlocksPerMultiProcessor = 32;
  made.regsPerBlock = made.regsPerMultiprocessor = 65536;
  made.maxThreadsDim[0] = made.maxThreadsDim[1] = made.maxThreadsPerBlock;
  made.maxThreadsDim[2] = 64;
  made.maxGridSize[0] = device_attribute(cudaDevAttrMaxGridDimX);
  made.maxGridSize[1] = made.maxGridSize[2] = 65535;
  *properties = made;
  return SUCCESS;
}

}  // extern "C"
}  // namespace rig
