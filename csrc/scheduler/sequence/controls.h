// Builds the control inputs (START, READY, END, CORRID) that the sequence scheduler adds to each
// request, and the filler requests for idle slots.
#pragma once

#include "core/request.h"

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

// Such as 42, or '42' for a string.
std::string sequence_text(const SequenceId& id);

// Why the model's CORRID control cannot carry the id, if it cannot.
std::optional<std::string> id_problem(std::span<const Control> controls, const SequenceId& id);
// Turns a counter into an id of the type that the CORRID control has. It fits an INT32.
SequenceId generated_id(std::span<const Control> controls, std::uint64_t number);

// Appends the controls to the request's inputs. If it is in no sequence, READY is false.
void add_controls(std::span<const Control> controls, bool batches, Request& request);

// A tensor's worth of zeros, or of empty strings.
BufferRef blank(DataType type, const Shape& shape);

// A request that can share a batch with `example`, has blank inputs, and asks for no output.
Request filler_like(const Request& example, std::span<const Control> controls, bool batches);

}  // namespace pyruntime
