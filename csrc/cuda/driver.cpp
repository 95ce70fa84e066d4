#include "cuda/driver.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace pyruntime::cuda {
namespace {

void* library() {
  static void* const handle = dlopen("libcuda.so.1", RTLD_NOW);
  return handle;
}

// Uncorrectable hardware errors (2xx), a kernel's faults (7xx), an MPS server's ending of its
// client (810), and an external device's failure (911).
bool poisons_process(int result) {
  constexpr std::array results{214, 220, 226, 700, 702, 710, 714, 715,
                               716, 717, 718, 719, 721, 810, 911};
  return std::ranges::count(results, result) != 0;
}

}  // namespace

bool has_driver() { return library() != nullptr; }

void* find_symbol(const char* name) {
  if (!has_driver()) {
    throw Error(Code::unavailable, "NVIDIA's driver (libcuda.so.1) is not installed");
  }
  void* address = dlsym(library(), name);
  if (address == nullptr) {
    throw Error(Code::unavailable, text("NVIDIA's driver is too old: it lacks ", name));
  }
  return address;
}

void check(int result, const char* call) {
  if (result == 0) return;
  const char* reason = nullptr;
  Function<int, const char**>("cuGetErrorString").unchecked(result, &reason);
  const std::string message =
      text(call, " failed with CUDA error ", result, ": ", reason ? reason : "unknown");
  if (!poisons_process(result)) throw Error(Code::internal, message);
  (void)std::fprintf(stderr, "pyruntime: %s; this process can no longer use the GPU\n",
                     message.c_str());
  _exit(EXIT_FAILURE);
}

void exit_if_faulted() {
  void* loaded = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (loaded == nullptr) return;
  constexpr const char* call = "cuCtxSynchronize";
  const auto synchronize = reinterpret_cast<int (*)()>(dlsym(loaded, call));
  const int result = synchronize == nullptr ? 0 : synchronize();
  dlclose(loaded);
  if (poisons_process(result)) check(result, call);
}

const Driver& driver() {
  static const Driver initialised = [] {
    const Driver found;
    found.init(0);
    return found;
  }();
  return initialised;
}

}  // namespace pyruntime::cuda
