#include "ipc/protocol.h"

#include <sys/socket.h>

#include <cstring>

#include "base/status.h"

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

void put_variant(Outbox& out, const auto& variant) {
  out.put(static_cast<std::uint8_t>(variant.index()));
  std::visit([&](const auto& value) { out.put(value); }, variant);
}

template <typename Variant, std::size_t index = 0>
Variant take_variant(Message& in, std::uint8_t which) {
  if constexpr (index + 1 < std::variant_size_v<Variant>) {
    if (which != index) return take_variant<Variant, index + 1>(in, which);
  }
  Message::expect(which == index);
  return in.take<std::variant_alternative_t<index, Variant>>();
}

void put_parameters(Outbox& out, const Parameters& parameters) {
  put_list(out, parameters, [&](const Parameter& parameter) {
    out.put(parameter.name);
    put_variant(out, parameter.value);
  });
}

Parameters take_parameters(Message& in) {
  return take_list(in, [&] {
    return Parameter{in.take<std::string>(), take_variant<Value>(in, in.take<std::uint8_t>())};
  });
}

void put_tensors(Outbox& out, const Tensors& tensors, const PutBytes& put_bytes) {
  put_list(out, tensors, [&](const Tensor& tensor) {
    out.put(tensor.name, tensor.type);
    out.put_list(tensor.shape);
    put_bytes(tensor.data);
    put_parameters(out, tensor.parameters);
  });
}

Tensors take_tensors(Message& in, const TakeBytes& take_bytes) {
  return take_list(in, [&] {
    Tensor tensor{in.take<std::string>(), in.take<DataType>(),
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

// An arena's id, with room for one descriptor.
struct DescriptorMessage {
  explicit DescriptorMessage(ArenaId arena = 0) : id(arena) {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  ArenaId id;
  iovec body{&id, sizeof id};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

void put_request(Outbox& out, const Request& request, const PutBytes& put_bytes) {
  const Context& context = *request.context;
  out.put(context.id);
  put_parameters(out, context.parameters);
  out.put(context.priority, context.timeout_us);
  put_variant(out, context.sequence_id);
  out.put(context.sequence_start, context.sequence_end);
  put_list(out, context.headers, [&](const auto& header) { out.put(header.first, header.second); });
  put_tensors(out, request.inputs, put_bytes);
  out.put_list(request.outputs);
  out.put(request.wants_device_outputs());
}

Request take_request(Message& in, const TakeBytes& take_bytes) {
  auto context = std::make_shared<Context>();
  context->id = in.take_text();
  context->parameters = take_parameters(in);
  context->priority = in.take<std::uint64_t>();
  context->timeout_us = in.take<std::uint64_t>();
  context->sequence_id = take_variant<SequenceId>(in, in.take<std::uint8_t>());
  context->sequence_start = in.take<bool>();
  context->sequence_end = in.take<bool>();
  context->headers =
      take_list(in, [&] { return std::pair{in.take<std::string>(), in.take<std::string>()}; });
  Request request{std::move(context), take_tensors(in, take_bytes),
                  take_list(in, [&] { return in.take<std::string>(); })};
  request.takes_device_outputs = in.take<bool>();
  return request;
}

void put_response(Outbox& out, const Response& response, const PutBytes& put_bytes) {
  out.put(response.status.code, response.status.message, response.status.is_bad_output);
  put_tensors(out, response.outputs, put_bytes);
  put_parameters(out, response.parameters);
  out.put(response.is_final, response.is_empty);
}

Response take_response(Message& in, const TakeBytes& take_bytes) {
  // Field by field: GCC 12 destroys a member of a nested initialiser twice if a later one throws.
  Response response;
  response.status.code = in.take<Code>();
  response.status.message = in.take_text();
  response.status.is_bad_output = in.take<bool>();
  response.outputs = take_tensors(in, take_bytes);
  response.parameters = take_parameters(in);
  response.is_final = in.take<bool>();
  response.is_empty = in.take<bool>();
  Message::expect(response.status.code <= Code::deadline_exceeded);
  for (const Tensor& tensor : response.outputs) Message::expect(!size_problem(tensor));
  return response;
}

std::pair<Descriptor, Descriptor> make_arena_socket() {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()),
          "socketpair");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

bool send_arena(const Descriptor& socket, ArenaId id, const Descriptor& file) {
  DescriptorMessage message(id);
  const int fd = file.get();
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof fd);
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  return sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) > 0;
}

std::optional<std::pair<ArenaId, Descriptor>> receive_arena(const Descriptor& socket) {
  DescriptorMessage message;
  if (recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC) <= 0) return std::nullopt;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr) throw Error(Code::internal, "too many files are open");
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  return std::pair(message.id, Descriptor(fd));
}

}  // namespace pyruntime
