#include "ipc/protocol.h"

namespace pyruntime {
namespace {

template <typename Items, typename Put>
void put_list(Outbox& out, const Items& items, Put put) {
  out.put(items.size());
  for (const auto& item : items) put(item);
}

template <typename Take>
auto take_list(Message& in, Take take) {
  std::vector<decltype(take())> items;
  const std::size_t count = in.take_count();
  items.reserve(std::min<std::size_t>(count, 64));
  while (items.size() < count) items.push_back(take());
  return items;
}

template <typename Variant>
void put_variant(Outbox& out, const Variant& variant) {
  out.put(static_cast<std::uint8_t>(variant.index()));
  std::visit(
      [&]<typename T>(const T& value) {
        if constexpr (std::is_same_v<T, std::string>) {
          out.put_text(value);
        } else if constexpr (std::is_same_v<T, bool>) {
          out.put_flag(value);
        } else {
          out.put(value);
        }
      },
      variant);
}

template <typename Variant, std::size_t index = 0>
Variant take_variant(Message& in, std::uint8_t which) {
  if constexpr (index + 1 < std::variant_size_v<Variant>) {
    if (which != index) return take_variant<Variant, index + 1>(in, which);
  }
  Message::expect(which == index);
  using T = std::variant_alternative_t<index, Variant>;
  if constexpr (std::is_same_v<T, std::string>) {
    return std::string(in.take_text());
  } else if constexpr (std::is_same_v<T, bool>) {
    return in.take_flag();
  } else {
    return in.take<T>();
  }
}

void put_parameters(Outbox& out, const Parameters& parameters) {
  put_list(out, parameters, [&](const Parameter& parameter) {
    out.put_text(parameter.name);
    put_variant(out, parameter.value);
  });
}

Parameters take_parameters(Message& in) {
  return take_list(in, [&] {
    return Parameter{std::string(in.take_text()), take_variant<Value>(in, in.take<std::uint8_t>())};
  });
}

void put_tensors(Outbox& out, const Tensors& tensors, const PutBytes& put_bytes) {
  put_list(out, tensors, [&](const Tensor& tensor) {
    out.put_text(tensor.name);
    out.put(tensor.type);
    put_list(out, tensor.shape, [&](std::int64_t dim) { out.put(dim); });
    put_bytes(tensor.data);
    put_parameters(out, tensor.parameters);
  });
}

Tensors take_tensors(Message& in, const TakeBytes& take_bytes) {
  return take_list(in, [&] {
    Tensor tensor{std::string(in.take_text()), in.take<DataType>(),
                  take_list(in, [&] { return in.take<std::int64_t>(); }), take_bytes(in),
                  take_parameters(in)};
    Message::expect(datatype_numbered(static_cast<std::size_t>(tensor.type)).has_value());
    Message::expect(tensor.type != DataType::bytes || !tensor.data.is_on_device());
    const std::size_t alignment = std::max<std::size_t>(element_size(tensor.type), 1);
    Message::expect(tensor.shape.size() <= max_rank &&
                    reinterpret_cast<std::uintptr_t>(tensor.data.data()) % alignment == 0);
    return tensor;
  });
}

}  // namespace

void put_request(Outbox& out, const Request& request, const PutBytes& put_bytes) {
  const Context& context = *request.context;
  out.put_text(context.id);
  put_parameters(out, context.parameters);
  out.put(context.priority);
  out.put(context.timeout_us);
  put_variant(out, context.sequence_id);
  out.put_flag(context.sequence_start);
  out.put_flag(context.sequence_end);
  put_list(out, context.headers, [&](const auto& header) {
    out.put_text(header.first);
    out.put_text(header.second);
  });
  put_tensors(out, request.inputs, put_bytes);
  put_list(out, request.outputs, [&](const std::string& name) { out.put_text(name); });
  out.put_flag(request.wants_device_outputs());
}

Request take_request(Message& in, const TakeBytes& take_bytes) {
  auto context = std::make_shared<Context>();
  context->id = in.take_text();
  context->parameters = take_parameters(in);
  context->priority = in.take<std::uint64_t>();
  context->timeout_us = in.take<std::uint64_t>();
  context->sequence_id = take_variant<SequenceId>(in, in.take<std::uint8_t>());
  context->sequence_start = in.take_flag();
  context->sequence_end = in.take_flag();
  context->headers = take_list(
      in, [&] { return std::pair{std::string(in.take_text()), std::string(in.take_text())}; });
  Request request{std::move(context), take_tensors(in, take_bytes),
                  take_list(in, [&] { return std::string(in.take_text()); })};
  request.takes_device_outputs = in.take_flag();
  return request;
}

void put_response(Outbox& out, const Response& response, const PutBytes& put_bytes) {
  out.put(response.status.code);
  out.put_text(response.status.message);
  out.put_flag(response.status.is_bad_output);
  put_tensors(out, response.outputs, put_bytes);
  put_parameters(out, response.parameters);
  out.put_flag(response.is_final);
  out.put_flag(response.is_empty);
}

Response take_response(Message& in, const TakeBytes& take_bytes) {
  // Field by field: GCC 12 destroys a member of a nested initialiser twice if a later one throws.
  Response response;
  response.status.code = in.take<Code>();
  response.status.message = in.take_text();
  response.status.is_bad_output = in.take_flag();
  response.outputs = take_tensors(in, take_bytes);
  response.parameters = take_parameters(in);
  response.is_final = in.take_flag();
  response.is_empty = in.take_flag();
  Message::expect(response.status.code <= Code::deadline_exceeded);
  for (const Tensor& tensor : response.outputs) Message::expect(!size_problem(tensor));
  return response;
}

}  // namespace pyruntime
