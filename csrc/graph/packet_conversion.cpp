#include "graph/packet_conversion.h"

#include "base/text.h"

namespace pyruntime {
namespace {

// Between a model that batches and one that does not, a batch dimension of one is added or removed
// if that is what makes the tensor fit.
void fit_batch(Shape& shape, std::uint32_t rows, const Shape& dims, bool batches) {
  if (batches && rows == 0 && fits(shape, dims)) {
    shape.insert(shape.begin(), 1);
  } else if (!batches && rows == 1 && !shape.empty() && shape[0] == 1 && !fits(shape, dims)) {
    shape.erase(shape.begin());
  }
}

void flatten(Packet& packet) {
  if (packet.parts.empty()) return;
  packet.tensors = packet.all_tensors();
  packet.parts.clear();
}

// Null unless the model needs one input and no more.
const TensorSpec* sole_input(const Signature& signature) {
  const auto& inputs = signature.inputs;
  if (inputs.size() == 1) return &inputs.front();
  if (std::ranges::count(inputs, false, &TensorSpec::is_optional) != 1) return nullptr;
  return &*std::ranges::find(inputs, false, &TensorSpec::is_optional);
}

void match_inputs(Tensors& tensors, bool is_response, const Signature& signature) {
  const auto is_unknown = [&](const Tensor& one) { return signature.input(one.name) == nullptr; };
  if (!std::ranges::all_of(tensors, is_unknown)) {
    if (is_response) std::erase_if(tensors, is_unknown);
  } else if (const TensorSpec* sole = sole_input(signature); sole && tensors.size() == 1) {
    tensors.front().name = sole->name;
  }
}

void keep_requested(Tensors& tensors, const std::vector<std::string>& requested) {
  std::erase_if(tensors, [&](auto& one) { return std::ranges::count(requested, one.name) == 0; });
}

// Triton's clients read these to tell which request of a sequence has been answered. An outer graph
// knows that already, so it gets them only if a step has changed the sequence.
Parameters sequence_parameters(const Request& request, const Packets& packets) {
  const auto marked = std::ranges::find_if(
      packets, [&](const Packet& one) { return one.context != request.context; });
  if (marked == packets.end() && (request.is_step || !is_sequence(request.context->sequence_id))) {
    return {};
  }
  const Context& context = marked == packets.end() ? *request.context : *marked->context;
  Value id = std::visit([](const auto& own) { return Value(own); }, context.sequence_id);
  const auto* number = std::get_if<std::uint64_t>(&id);
  if (number != nullptr && (request.is_step || std::in_range<std::int64_t>(*number))) {
    id = static_cast<std::int64_t>(*number);  // as Triton gives it, and as an outer graph takes it
  }
  return {{"sequence_id", std::move(id)},
          {"sequence_start", context.sequence_start},
          {"sequence_end", context.sequence_end}};
}

Response declared_response(const Call& call, Packets packets) {
  const Signature& signature = call.model->signature();
  for (Packet& packet : packets) {
    keep_requested(packet.tensors, call.request.outputs);
    for (Tensor& tensor : packet.tensors) {
      const TensorSpec& spec = *signature.output(tensor.name);
      fit_batch(tensor.shape, packet.rows, spec.reshape ? *spec.reshape : spec.dims,
                call.rows != 0);
    }
  }
  Tensors& outputs = merge(packets).tensors;
  // In the order declared, whichever step ended first.
  std::ranges::sort(outputs, {}, [&](auto& tensor) { return signature.output(tensor.name); });
  return {.outputs = std::move(outputs), .parameters = sequence_parameters(call.request, packets)};
}

Response schemaless_response(const Call& call, Packet packet) {
  if (!packet.status.ok()) return {.status = std::move(packet.status)};
  flatten(packet);
  for (const std::string& name : call.request.outputs) {
    if (find_named(packet.tensors, name)) continue;
    return {.status = {Code::invalid_argument,
                       text("unexpected inference output '", name, "' for model '",
                            call.model->name(), "', which gave ", quoted_names(packet.tensors))}};
  }
  if (!call.request.outputs.empty()) keep_requested(packet.tensors, call.request.outputs);
  return {.outputs = std::move(packet.tensors), .parameters = std::move(packet.parameters)};
}

}  // namespace

void carry_parameters(Packet& packet) {
  const auto is_replaced = [&](const Parameter& one) {
    return one.name == "content_type" || find_named(packet.parameters, one.name);
  };
  if (packet.parameters.empty() && std::ranges::none_of(packet.context->parameters, is_replaced)) {
    return;
  }
  Parameters& carried = edit(packet.context).parameters;
  std::erase_if(carried, is_replaced);
  std::ranges::move(packet.parameters, std::back_inserter(carried));
  packet.parameters.clear();
}

Request tensor_request(Packet&& packet) {
  flatten(packet);
  return {std::move(packet.context), std::move(packet.tensors), std::move(packet.outputs)};
}

Request packet_request(Packet&& packet) {
  Request request{packet.context, {}, {}};
  request.packet = std::make_shared<Packet>(std::move(packet));
  return request;
}

Response packet_response(Packet&& packet) {
  return {.status = packet.status, .packet = std::make_shared<Packet>(std::move(packet))};
}

Request step_request(const CallNode& step, const Signature& signature, Packets packets) {
  const bool is_response = !packets.front().model.empty() || !packets.front().parts.empty();
  for (Packet& packet : packets) {
    flatten(packet);
    if (step.matches_inputs && !signature.is_schemaless) {
      match_inputs(packet.tensors, is_response, signature);
    }
    for (Tensor& tensor : packet.tensors) {
      if (const TensorSpec* spec = signature.input(tensor.name)) {
        fit_batch(tensor.shape, packet.rows, spec->dims, signature.batches());
      }
    }
  }
  Packet& packet = merge(packets);
  if (step.carries_parameters && is_response) carry_parameters(packet);
  if (!step.outputs.empty()) packet.outputs = step.outputs;
  return tensor_request(std::move(packet));
}

Packet response_packet(Response&& response, const Model& model, InheritedFields sent) {
  if (response.packet) return std::move(*response.packet);
  Packet packet{.context = std::move(sent.context),
                .tensors = std::move(response.outputs),
                .rows = response.rows,
                .parameters = std::move(response.parameters),
                .model = model.name(),
                .version = model.version(),
                .status = std::move(response.status),
                .tags = {.format = sent.format}};
  if (response.is_from_shared_batch) mark_shared_batch(packet);
  return packet;
}

void apply_sequence_parameters(Packet& response) {
  Context* marked = nullptr;
  for (const auto& [name, value] : response.parameters) {
    const bool is_id = name == "sequence_id";
    if (!is_id && name != "sequence_start" && name != "sequence_end") continue;
    if (!marked) {
      marked = &edit(response.context);
      marked->sequence_start = marked->sequence_end = false;
    }
    if (const auto* flag = std::get_if<bool>(&value); flag && !is_id) {
      (name == "sequence_start" ? marked->sequence_start : marked->sequence_end) = *flag;
    } else if (const auto* number = std::get_if<std::int64_t>(&value); number && is_id) {
      marked->sequence_id = static_cast<std::uint64_t>(*number);
    } else if (const auto* string = std::get_if<std::string>(&value); string && is_id) {
      marked->sequence_id = *string;
    } else {
      response.status = {Code::invalid_argument,
                         text("its response's parameter '", name, "' must be ",
                              is_id ? "an integer or a string" : "true or false")};
    }
  }
}

void adopt_step_sequence(Packets& packets, const Context& own) {
  const auto marked =
      std::ranges::find_if(packets, [&](const Packet& one) { return one.context.get() != &own; });
  if (marked != packets.end()) packets.front().context = marked->context;
}

Response graph_response(const Call& call, Packets packets) {
  if (!call.model->signature().is_schemaless) return declared_response(call, std::move(packets));
  Packet& packet = merge(packets);
  if (!call.request.packet) return schemaless_response(call, std::move(packet));
  return packet_response(std::move(packet));
}

}  // namespace pyruntime
