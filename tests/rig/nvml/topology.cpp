// NVML, from which NCCL learns the topology: GPUs on PCIe, with no NVLink and no peer access.
#include <cstdlib>
#include <cstring>

#include "../device/device.h"
#include "nvml.h"

namespace rig {
namespace {

constexpr int NVML_P2P_NOT_SUPPORTED = 5;
constexpr size_t PCI_INFO_BYTES = 68;

}  // namespace

extern "C" {

int nvmlInit() { return SUCCESS; }
int nvmlInit_v2() { return SUCCESS; }
int nvmlInitWithFlags(unsigned) { return SUCCESS; }
int nvmlShutdown() { return SUCCESS; }
const char* nvmlErrorString(int) { return "not modelled"; }

int nvmlDeviceGetHandleByIndex(unsigned index, NvmlDevice* device) {
  *device = index + 1;
  return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId(const char* id, NvmlDevice* device) {
  const long bus = strtol(strchr(id, ':') + 1, nullptr, 16);
  return nvmlDeviceGetHandleByIndex(bus - FIRST_PCI_BUS, device);
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, NvmlDevice* device) {
  return nvmlDeviceGetHandleByPciBusId(id, device);
}

int nvmlDeviceGetCount_v2(int* count) { return answer(count, INSTALLED_DEVICES); }
int nvmlDeviceGetIndex(NvmlDevice device, int* index) { return answer(index, device - 1); }
int nvmlDeviceGetCurrPcieLinkGeneration(NvmlDevice, int* number) { return answer(number, 4); }
int nvmlDeviceGetCurrPcieLinkWidth(NvmlDevice, int* lanes) { return answer(lanes, 16); }
int nvmlDeviceGetNvLinkCapability(NvmlDevice, int, int, int* has) { return answer(has, false); }

int nvmlDeviceGetP2PStatus(NvmlDevice, NvmlDevice, int, int* status) {
  return answer(status, NVML_P2P_NOT_SUPPORTED);
}

int nvmlDeviceGetCudaComputeCapability(NvmlDevice, int* major, int* minor) {
  *minor = 0;
  return answer(major, COMPUTE_CAPABILITY_MAJOR);
}

// NCCL calls this one without checking that it exists.
int nvmlDeviceGetPciInfo_v3(NvmlDevice, void* info) {
  memset(info, 0, PCI_INFO_BYTES);
  return SUCCESS;
}

}  // extern "C"
}  // namespace rig
