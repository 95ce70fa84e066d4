// A stand-in for libnvidia-ml.so.1, with three GPUs: one that reports everything, one that may not
// be opened, and one that reports only its memory.
#include <cstdint>
#include <cstdio>

namespace {

enum Result { success = 0, uninitialized = 1, not_supported = 3, no_permission = 4, mismatch = 25 };

struct Device {
  int index;
};
struct Utilization {
  unsigned gpu, memory;
};
struct Memory {
  unsigned version;
  std::uint64_t total, reserved, free, used;
};

Device devices[] = {{0}, {1}, {2}};
bool is_initialized = false;

template <typename T>
Result report(const Device* device, T* result, T value) {
  if (device->index != 0) return not_supported;
  *result = value;
  return success;
}

}  // namespace

extern "C" {

Result nvmlInitWithFlags(unsigned) {
  is_initialized = true;
  return success;
}

Result nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 3;
  return is_initialized ? success : uninitialized;
}

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, Device** device) {
  if (index == 1) return no_permission;
  *device = &devices[index];
  return success;
}

Result nvmlDeviceGetUUID(Device* device, char* uuid, unsigned length) {
  std::snprintf(uuid, length, "GPU-fake-%d", device->index);
  return success;
}

Result nvmlDeviceGetMemoryInfo_v2(Device*, Memory* memory) {
  if (memory->version != 0x02000028) return mismatch;
  *memory = {memory->version, 80ULL << 30, 1ULL << 30, 73ULL << 30, 6ULL << 30};
  return success;
}

Result nvmlDeviceGetUtilizationRates(Device* device, Utilization* utilization) {
  return report(device, utilization, {25, 60});
}

Result nvmlDeviceGetPowerUsage(Device* device, unsigned* milliwatts) {
  return report(device, milliwatts, 70'500U);
}

Result nvmlDeviceGetPowerManagementLimit(Device* device, unsigned* milliwatts) {
  return report(device, milliwatts, 700'000U);
}

Result nvmlDeviceGetTotalEnergyConsumption(Device* device, std::uint64_t* millijoules) {
  static std::uint64_t total = 1ULL << 40;
  return report(device, millijoules, total += 500);
}
}
