// A sequence's implicit state. Between requests it stays where the model put it.
#pragma once

#include <memory_resource>
#include <span>

#include "core/request.h"
#include "scheduler/sequence/options.h"

namespace pyruntime {

// The same bytes, which a worker may read in place but whose changes nobody else will see.
BufferRef protect(const BufferRef& bytes);

class State {
 public:
  explicit State(std::pmr::memory_resource& memory) : values_(&memory) {}

  void reset(std::span<const StateSpec> specs);
  void clear() { values_.clear(); }

  // Appends the state to the request's inputs, and its next value to the outputs asked for.
  void lend(std::span<const StateSpec> specs, bool batches, Request& request) const;

  // Keeps the next value, and leaves it in `outputs` only if the caller has `asked` for it.
  // If something is wrong with it, or it `is_required` and missing, says so and keeps the old one.
  std::optional<std::string> take(std::span<const StateSpec> specs, bool batches, bool is_required,
                                  std::span<const std::string> asked, Tensors& outputs);

 private:
  struct Value {
    BufferRef data;
    std::pmr::string tiny;  // in place of `data`, unless it is empty
    Shape shape{};  // empty while it is the initial one, so that a fixed shape is never looked up
  };

  std::pmr::vector<Value> values_;  // one for each spec
};

}  // namespace pyruntime
