// NVML's figures on a GPU's health. Each is a file in $RIG_NVML, which tests/rig/health.py writes.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <set>
#include <string>

#include "../device/device.h"
#include "nvml.h"

namespace rig {
namespace {

constexpr int64_t ABSENT = -1, MAX_CLOCK_MHZ = 1410;
constexpr uint64_t XID_EVENT = 8;
constexpr NvmlDevice MIG_HANDLES = 0x1000;  // plus the instance

struct XidEvent {
  NvmlDevice device;
  uint64_t type, data;
  unsigned gpu_instance, compute_instance;
};

struct EventSet {
  std::set<NvmlDevice> devices;
  std::streamoff position = 0;
};

std::string path_of(const std::string& name) {
  const char* folder = getenv("RIG_NVML");
  return folder ? std::string(folder) + "/" + name : "";
}

int64_t figure(NvmlDevice device, const std::string& name, int64_t otherwise) {
  int64_t value;
  std::ifstream file(path_of(std::to_string(device - 1) + "." + name));
  return file >> value ? value : otherwise;
}

template <typename Number>
int give(NvmlDevice device, const std::string& name, int64_t otherwise, Number* target) {
  if (figure(device, "crashes", 0)) _exit(139);
  while (figure(device, "hangs", 0)) usleep(10000);
  if (figure(device, "lost", 0)) return LOST;
  const int64_t value = figure(device, name, otherwise);
  return value == ABSENT ? UNSUPPORTED : answer(target, value);
}

}  // namespace

extern "C" {

int nvmlDeviceGetTotalEccErrors(NvmlDevice device, int type, int counter, uint64_t* count) {
  return give(device, type == 1 && counter == 0 ? "ecc_errors" : "other_ecc_errors", 0, count);
}

int nvmlDeviceGetRemappedRows(NvmlDevice device, unsigned* corrected, unsigned* uncorrected,
                              unsigned* is_pending, unsigned* has_failed) {
  *corrected = *uncorrected = 0;
  give(device, "remap_pending", 0, is_pending);
  return give(device, "remap_failed", 0, has_failed);
}

// As in a driver before 535, which lacks nvmlDeviceGetCurrentClocksEventReasons.
int nvmlDeviceGetCurrentClocksThrottleReasons(NvmlDevice device, uint64_t* reasons) {
  return give(device, "reasons", 0, reasons);
}

int nvmlDeviceGetClockInfo(NvmlDevice device, int, unsigned* mhz) {
  return give(device, "clock_mhz", MAX_CLOCK_MHZ, mhz);
}

int nvmlDeviceGetMaxClockInfo(NvmlDevice, int, unsigned* mhz) { return answer(mhz, MAX_CLOCK_MHZ); }

int nvmlDeviceGetTemperature(NvmlDevice device, int, unsigned* celsius) {
  return give(device, "celsius", 60, celsius);
}

int nvmlDeviceGetNvLinkState(NvmlDevice device, unsigned link, unsigned* is_up) {
  if (link >= figure(device, "links", 0)) return INVALID_ARGUMENT;
  return give(device, "link" + std::to_string(link) + "_up", 1, is_up);
}

int nvmlDeviceGetNvLinkErrorCounter(NvmlDevice device, unsigned link, int, uint64_t* count) {
  return give(device, "link" + std::to_string(link) + "_errors", 0, count);
}

int nvmlDeviceGetMigMode(NvmlDevice device, unsigned* current, unsigned* pending) {
  *pending = 0;
  return give(device, "mig", 0, current);
}

// A UUID's first byte is the GPU's index plus one, as in the model of CUDA. Its second is the
// MIG instance.
int nvmlDeviceGetHandleByUUID(const char* uuid, NvmlDevice* device) {
  unsigned gpu, instance;
  if (sscanf(uuid, "MIG-%2x%2x", &gpu, &instance) != 2) return NOT_FOUND;
  return answer(device, MIG_HANDLES + instance);
}

int nvmlDeviceGetGpuInstanceId(NvmlDevice device, unsigned* id) {
  return device < MIG_HANDLES ? UNSUPPORTED : answer(id, device - MIG_HANDLES);
}

int nvmlEventSetCreate(EventSet** set) {
  *set = new EventSet;
  (*set)->position =
      std::max<std::streamoff>(0, std::ifstream(path_of("xids"), std::ios::ate).tellg());
  return SUCCESS;
}

int nvmlDeviceRegisterEvents(NvmlDevice device, uint64_t types, EventSet* set) {
  if (types & XID_EVENT) set->devices.insert(device);
  return SUCCESS;
}

int nvmlEventSetWait_v2(EventSet* set, XidEvent* event, unsigned) {
  std::ifstream file(path_of("xids"));
  file.seekg(set->position);
  for (uint64_t index, code, instance; file >> index >> code >> instance;) {
    set->position = file.tellg();
    *event = {index + 1, XID_EVENT, code, unsigned(instance), unsigned(instance)};
    if (set->devices.count(event->device)) return SUCCESS;
  }
  return TIMEOUT;
}

}  // extern "C"
}  // namespace rig
