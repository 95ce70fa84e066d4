// Describes the inputs and outputs of a request that are in its client's CUDA shared memory. The
// frontend fills it in, and Transfers has the copy worker read and write the ranges.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace pyruntime {

struct CudaMemory {
  std::string handle;  // a cudaIpcMemHandle_t, in hexadecimal
  std::int64_t device = 0;
  bool is_registered = true;  // a call that is under way may still use it afterwards
};

struct CudaRange {
  std::shared_ptr<const CudaMemory> memory;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

struct CudaRanges {
  std::vector<std::pair<std::size_t, CudaRange>> inputs;   // by index
  std::vector<std::pair<std::string, CudaRange>> outputs;  // by name
  std::set<std::string> filled{};  // the outputs whose range holds a response
};

// Nothing tells the server when a client has read its memory, so a range is written only once.
inline constexpr std::string_view range_is_filled =
    "its range of shared memory holds an earlier response to this request; ask for a decoupled "
    "model's output without shared memory if it comes more than once";

}  // namespace pyruntime
