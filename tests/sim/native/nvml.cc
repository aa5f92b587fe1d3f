// A stand-in for libnvidia-ml, under the real nvidia-ml-py. Other programs hold 300 MiB of each GPU.
#include <cstdio>

#include "gpu.h"

using namespace sim;

namespace {
constexpr int kNotFound = 6;
int number_of(void* handle) { return reinterpret_cast<Address>(handle) - 1; }
}  // namespace

extern "C" {

int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = kDevices, 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** handle) {
  return index < kDevices ? (*handle = reinterpret_cast<void*>(Address(index + 1)), 0) : kNotFound;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** handle) {
  unsigned bus;
  return sscanf(id, "0000:%x:00.0", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus - 0xa0, handle) : kNotFound;
}

int nvmlDeviceGetUUID(void* handle, char* text, unsigned length) {
  return snprintf(text, length, "GPU-00000000-0000-0000-0000-%012d", number_of(handle)), 0;
}

int nvmlDeviceGetName(void*, char* text, unsigned length) { return snprintf(text, length, "Simulated GPU"), 0; }

int nvmlDeviceGetMemoryInfo(void*, unsigned long long* total_free_used) {
  total_free_used[0] = kCapacity, total_free_used[1] = kCapacity - 300 * kMiB, total_free_used[2] = 300 * kMiB;
  return 0;
}
}
