// What the two parts of NVML's model share. It needs none of CUDA's headers, nor the model of CUDA.
#pragma once
#include <cstdint>

namespace rig {

// A device's handle is its index plus one, so that none is null.
using NvmlDevice = uintptr_t;
enum NvmlStatus { INVALID_ARGUMENT = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, LOST = 15 };

template <typename Number>
int answer(Number* target, int64_t value) {
  *target = value;
  return 0;
}

}  // namespace rig
