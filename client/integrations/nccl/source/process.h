// What the plugin finds out about its process, and the one setting that it changes there.
#pragma once
#include <dlfcn.h>
#include <glob.h>

#include "job_folder.h"

namespace rankwatch {

// Whether the launcher's variables show a job on several hosts.
inline bool launcher_spans_hosts() {
  for (const auto& [total, local] : ALL_AND_LOCAL_RANK_COUNTS)
    if (getenv(total) && getenv(local) && variable(total) != variable(local)) return true;
  for (const char* nodes : NODE_COUNT_VARIABLES)
    if (getenv(nodes)) return variable(nodes) != "1";
  return false;
}

// All ranks must agree on this setting, and another host may run without the plugin. So it is
// changed only in a job on one host. `rankwatch run` has defined the variable, as empty, so this
// moves no other thread's environment.
inline void keep_broadcasts_traceable(int communicator_hosts) {
  if (communicator_hosts > 1 || launcher_spans_hosts()) return;
  const char* setting = getenv(BROADCAST_VARIABLE);
  if (setting && !*setting) setenv(BROADCAST_VARIABLE, "0", 1);
}

// Kernel events take shared memory, and NCCL crashes without it. And from version 6, a broadcast
// loses its events unless that setting is off. In a CUDA graph, NCCL's proxy thread then waits for
// times that never come, and the communicator cannot be destroyed.
inline bool are_kernels_safe_to_trace(int nccl_version) {
  struct statvfs space = {};
  statvfs("/dev/shm", &space);
  if (space.f_blocks * space.f_frsize < SMALLEST_SHARED_MEMORY_BYTES) return false;
  return nccl_version < 6 || variable(BROADCAST_VARIABLE) == "0";
}

// NCCL has loaded the driver, and has set the device on this thread.
inline int current_device() {
  int device = 0;
  if (void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
    if (void* get = dlsym(driver, "cuCtxGetDevice")) reinterpret_cast<int (*)(int*)>(get)(&device);
    dlclose(driver);
  }
  return device;
}

// The fields of a `gpu` note on this device, or nothing if the driver does not give them.
inline std::string describe_gpu(int device) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (!driver) return "";
  const auto get_bus =
      reinterpret_cast<int (*)(char*, int, int)>(dlsym(driver, "cuDeviceGetPCIBusId"));
  const auto get_uuid =
      reinterpret_cast<int (*)(uint8_t*, int)>(dlsym(driver, "cuDeviceGetUuid_v2"));
  char bus[32] = {};
  uint8_t bytes[16] = {};
  const bool is_known =
      get_bus && get_uuid && !get_bus(bus, sizeof bus - 1, device) && !get_uuid(bytes, device);
  dlclose(driver);
  std::string uuid;
  for (int index = 0; index < 16; ++index) {
    if (index >= 4 && index <= 10 && index % 2 == 0) uuid += '-';
    for (const int digit : {bytes[index] >> 4, bytes[index] & 15})
      uuid += "0123456789abcdef"[digit];
  }
  return is_known ? "\"bus\":" + quoted(bus) + ",\"uuid\":" + quoted(uuid) : "";
}

inline int parent_of(int pid) {
  char text[512] = {};
  const int file = open(("/proc/" + std::to_string(pid) + "/stat").c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  const char* name_end = read(file, text, sizeof text - 1) > 0 ? strrchr(text, ')') : nullptr;
  close(file);
  return name_end ? atoi(name_end + strlen(") S ")) : 0;
}

// A program that a rank has started inherits that rank's variables, but is not that rank.
inline bool is_below_a_rank() {
  for (int pid = getppid(); pid > 1; pid = parent_of(pid)) {
    for (const std::string& folder : job_folders()) {
      const std::string pattern = folder + "/" + std::to_string(pid) + "-*" + RING_SUFFIX;
      glob_t found = {};
      const bool has_ring = glob(pattern.c_str(), 0, nullptr, &found) == 0;
      globfree(&found);
      if (has_ring) return true;
    }
  }
  return false;
}

}  // namespace rankwatch
