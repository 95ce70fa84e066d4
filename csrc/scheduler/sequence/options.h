// A model's `sequence_batching` settings, already validated, for SequenceScheduler.
#pragma once

#include <vector>

#include "core/tensor.h"

namespace pyruntime {

// An input that tells the model where a sequence stands.
struct Control {
  enum class Kind : std::uint8_t { start, ready, end, id };  // as in model_config.proto

  Kind kind;
  std::string name;
  DataType type;
  BufferRef no{};  // one element each; an id has neither
  BufferRef yes{};
};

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

struct SequenceOptions {
  bool is_direct = true;      // a request's place in its batch is its sequence's slot
  std::uint32_t slots = 1;    // sequences that an instance has at a time
  float min_utilization = 0;  // direct: the share of slots that a batch waits for
  std::uint64_t max_delay_us = 0;
  std::vector<std::uint32_t> preferred_sizes{};  // oldest; empty: the maximum
  bool preserves_order = false;  // oldest: a step's responses wait for those of earlier steps
  std::uint64_t max_idle_us = 1'000'000;
  bool is_iterative = false;  // each request is a whole sequence, and may be rescheduled
  bool joins_states = true;   // the backend needs a batch's states to have one shape
  std::vector<Control> controls{};
  std::vector<StateSpec> states{};
};

}  // namespace pyruntime
