// A sequence's implicit state: outputs that the scheduler feeds back as inputs of the next request.
// Between requests, large state stays in the memory where the model wrote it.
#pragma once

#include <memory_resource>

#include "core/request.h"

namespace pyruntime {

// An output that comes back as an input of the sequence's next request.
struct StateSpec {
  std::string input;
  std::string output;
  DataType type;
  Shape dims;          // without the batch's; -1 is any size
  Shape initial_dims;  // likewise, and fixed
  BufferRef initial;
  bool is_in_place = false;  // the model may overwrite it, so a failed request may change it
};

// Returns the same bytes, marked so that a worker may read them in place but cannot change them.
BufferRef protect(const BufferRef& bytes);

class ImplicitState {
 public:
  explicit ImplicitState(std::pmr::memory_resource& memory) : values_(&memory) {}

  void reset(std::span<const StateSpec> specs);
  void clear() { values_.clear(); }

  // Appends the state to the request's inputs, and its next value to the outputs asked for.
  void add_to(std::span<const StateSpec> specs, bool batches, Request& request) const;

  // Takes the next state from `outputs`, and leaves it there only if the caller has `asked` for it.
  // If it is invalid, or `is_required` and missing, returns the problem and keeps the old state.
  std::optional<std::string> take(std::span<const StateSpec> specs, bool batches, bool is_required,
                                  std::span<const std::string> asked, Tensors& outputs);

 private:
  struct Value {
    BufferRef data;
    std::pmr::string inline_bytes;  // in place of `data`, unless it is empty
    Shape shape{};  // empty while it is the initial one, so that a fixed shape is never looked up
  };

  std::pmr::vector<Value> values_;  // one for each spec
};

}  // namespace pyruntime
