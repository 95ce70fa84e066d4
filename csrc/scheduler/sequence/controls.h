// The control inputs that a sequence model gets with each request, and the fillers of idle slots.
#pragma once

#include <span>

#include "core/request.h"
#include "scheduler/sequence/options.h"

namespace pyruntime {

// Such as 42, or '42' for a string.
std::string sequence_text(const SequenceId& id);

// Why the model's CORRID control cannot carry the id, if it cannot.
std::optional<std::string> id_problem(std::span<const Control> controls, const SequenceId& id);
// The number as an id of the kind that the controls can carry. It fits an INT32.
SequenceId made_up_id(std::span<const Control> controls, std::uint64_t number);

// Appends them to the request's inputs. With no sequence in its context, READY is false.
void add_controls(std::span<const Control> controls, bool batches, Request& request);

// Zeros, or empty strings.
BufferRef blank(DataType type, const Shape& shape);

// A request that can share a batch with `model`, has blank inputs, and asks for no output.
Request filler_like(const Request& model, std::span<const Control> controls, bool batches);

}  // namespace pyruntime
