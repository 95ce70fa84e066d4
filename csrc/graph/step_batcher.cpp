#include "graph/step_batcher.h"

#include <cstring>

#include "core/completion_tracker.h"
#include "graph/packet_conversion.h"

namespace pyruntime {
namespace {

// The size of the first `count` elements. Each BYTES element follows its length.
std::size_t size_of_first(std::size_t count, DataType type, std::string_view bytes) {
  if (type != DataType::bytes) return count * element_size(type);
  std::size_t size = 0;
  for (std::uint32_t length = 0; count != 0; --count) {
    std::memcpy(&length, bytes.data() + size, sizeof length);
    size += sizeof length + length;
  }
  return size;
}

bool has_rows(const Tensor& tensor) {
  return !tensor.shape.empty() && tensor.shape[0] > 0 && tensor.data.size() != 0;
}

bool can_concatenate(const Tensor& one, const Tensor& other) {
  return one.name == other.name && one.type == other.type && one.parameters == other.parameters &&
         std::ranges::equal(std::span(one.shape).subspan(1), std::span(other.shape).subspan(1));
}

Tensor concatenate_rows(std::span<const Tensor* const> parts) {
  Tensor whole = parts.back()->share();
  std::size_t size = 0;
  whole.shape[0] = 0;
  for (const Tensor* part : parts) {
    size += part->data.size();
    whole.shape[0] += part->shape[0];
  }
  whole.data = BufferRef::on_heap(size);
  std::byte* end = whole.data.data();
  for (const Tensor* part : parts) end = std::copy_n(part->data.data(), part->data.size(), end);
  return whole;
}

Tensors split_rows(const Tensor& whole, std::span<const std::int64_t> counts) {
  Tensors parts;
  std::string_view rest = whole.data.view();
  for (const std::int64_t rows : counts) {
    Tensor& part = parts.emplace_back(whole.share());
    part.shape[0] = rows;
    const std::size_t size = size_of_first(element_count(part.shape).value_or(0), part.type, rest);
    part.data = Storage().copy(rest.substr(0, size));
    rest.remove_prefix(size);
  }
  return parts;
}

Packet& packet_of(const Call& call) { return *call.request.packet; }
std::int64_t rows_of(const Call& call) { return packet_of(call).tensors.front().shape[0]; }
const std::shared_ptr<CompletionTracker>& tracker_of(const Call& call) {
  return call.request.context->tracker;
}

// If not, the tensors of later calls in the batch would be misaligned with one another.
bool has_equal_rows(const Call& call) {
  return std::ranges::all_of(packet_of(call).tensors,
                             [&](const Tensor& one) { return one.shape[0] == rows_of(call); });
}

bool may_share_batch(const Call& one, const Call& other) {
  if (one.request.is_side_work != other.request.is_side_work ||
      !std::ranges::equal(packet_of(one).tensors, packet_of(other).tensors, can_concatenate)) {
    return false;
  }
  if (one.request.is_side_work) return has_equal_rows(one) == has_equal_rows(other);
  // A batch has one call's parameters, which must not change another client's answer. And a tracked
  // batch is retried without end, whereas a client must be told of a failure.
  return packet_of(one).context->parameters == packet_of(other).context->parameters &&
         (tracker_of(one) == nullptr) == (tracker_of(other) == nullptr);
}

// Returns the last tracked call, or else the last call. The other trackers follow its tracker.
const Call& choose_leader(const std::map<CallId, Call*>& calls) {
  const Call* leader = calls.rbegin()->second;
  for (const auto& [id, call] : calls) {
    if (tracker_of(*call)) leader = call;
  }
  for (const auto& [id, call] : calls) {
    if (tracker_of(*call)) tracker_of(*call)->follow(*tracker_of(*leader));
  }
  return *leader;
}

Packet joined_rows(const std::map<CallId, Call*>& calls) {
  Packet& last = packet_of(*calls.rbegin()->second);
  Packet whole = last.envelope();
  if (calls.size() == 1) {
    whole.tensors = std::move(last.tensors);
    return whole;
  }
  // The step may be a pipeline, whose work on these rows outlasts its answer.
  Context& context = edit(whole.context);
  context.tracker = tracker_of(choose_leader(calls));
  context.is_from_shared_batch = true;
  for (std::size_t position = 0; position < last.tensors.size(); ++position) {
    std::vector<const Tensor*> parts;
    parts.reserve(calls.size());
    for (const auto& [id, call] : calls) parts.push_back(&packet_of(*call).tensors[position]);
    whole.tensors.push_back(concatenate_rows(parts));
  }
  return whole;
}

}  // namespace

StepBatcher::StepBatcher(Core& core, const Node& node)
    : Model(core, node.label, 1, {.inputs = {}, .outputs = {}, .is_schemaless = true}),
      rule_(node.batching) {
  if (const auto* step = node.as<CallNode>()) step_ = *step;
}

void StepBatcher::start(Call& call) {
  Packet& packet = packet_of(call);
  if (!packet.model.empty() && (!step_ || step_->carries_parameters)) carry_parameters(packet);
  packet.model.clear();
  if (is_retired() || packet.tensors.empty() || !std::ranges::all_of(packet.tensors, has_rows) ||
      !(call.request.is_side_work || (is_divisible_ && has_equal_rows(call)))) {
    return send_alone(call);
  }
  const PendingId id = batch_of_[call.id] = batch_for(call);
  PendingBatch& batch = batches_.at(id);
  batch.calls.emplace(call.id, &call);
  ++waiting_;
  batch.rows += rows_of(call);
  batch.bytes += packet.bytes();
  if (batch.rows >= rule_.rows || batch.bytes >= max_bytes) send(id);
  if (filling_.size() > max_kinds) send(filling_.front());
}

StepBatcher::PendingId StepBatcher::batch_for(const Call& call) {
  for (const PendingId id : filling_) {
    if (may_share_batch(*batches_.at(id).calls.begin()->second, call)) return id;
  }
  const PendingId id = filling_.emplace_back(++last_batch_);
  Instant end = call.request.is_side_work ? never : core().now() + client_window;
  if (rule_.window_us != 0) end = after(core().now(), microseconds(rule_.window_us));
  batches_[id].window.set(core().timers(), end, [this, id] { send(id); });
  return id;
}

void StepBatcher::send_alone(Call& call) {
  const PendingId id = batch_of_[call.id] = ++last_batch_;
  batches_[id].calls.emplace(call.id, &call);
  ++waiting_;
  send(id);
}

void StepBatcher::send(PendingId id) {
  std::erase(filling_, id);
  PendingBatch& batch = batches_.at(id);
  batch.window.clear();
  waiting_ -= batch.calls.size();
  bool blocks_worker = false;
  for (const auto& [member, call] : batch.calls) {
    batch.members.push_back(member);
    if (batch.calls.size() != 1) batch.counts.push_back(rows_of(*call));
    blocks_worker = blocks_worker || call->request.blocks_worker;
  }
  Packets packets;
  packets.push_back(joined_rows(batch.calls));
  Request request = step_ ? step_request(*step_, target_->signature(), std::move(packets))
                          : packet_request(std::move(packets.front()));
  const Request& last = batch.calls.rbegin()->second->request;
  request.parent = last.parent;
  request.is_step = true;
  request.is_side_work = last.is_side_work;
  request.blocks_worker = blocks_worker;
  batch.sent = core().submit(target_, std::move(request), *this, id);
}

void StepBatcher::cancel(Call& call) {
  const PendingId id = batch_of_.extract(call.id).mapped();
  PendingBatch& batch = batches_.at(id);
  batch.calls.erase(call.id);
  if (batch.sent == 0) {
    --waiting_;
    batch.rows -= rows_of(call);
    batch.bytes -= packet_of(call).bytes();
  }
  if (batch.calls.empty()) {
    core().cancel(batch.sent);
    std::erase(filling_, id);
    batches_.erase(id);
  }
  core().respond(call, cancelled_response());
}

void StepBatcher::on_response(std::uint64_t id, Response response) {
  const auto ended = batches_.extract(id);
  const PendingBatch& batch = ended.mapped();
  Call& last = *batch.calls.rbegin()->second;
  const bool is_empty = response.is_empty;  // the model is a pipeline, with a batch of its own
  Packet result = response_packet(std::move(response), *target_, {packet_of(last).context});
  for (const auto& [member, call] : batch.calls) batch_of_.erase(member);
  const auto has_all_rows = [&](const Tensor& output) {
    return !output.shape.empty() && output.shape[0] == batch.rows;
  };
  if (is_empty) {
    for (const auto& [member, call] : batch.calls) core().respond(*call, {.is_empty = true});
  } else if (batch.members.size() == 1) {
    core().respond(last, packet_response(std::move(result)));
  } else if (last.request.is_side_work) {
    send_whole_result(batch, result);
  } else if (result.status.ok() && std::ranges::all_of(result.tensors, has_all_rows)) {
    send_rows_of_result(batch, result);
  } else {
    if (result.status.ok()) is_divisible_ = false;
    for (const auto& [member, call] : batch.calls) send_alone(*call);
  }
}

void StepBatcher::send_whole_result(const PendingBatch& batch, const Packet& result) {
  const Call* receiver = &choose_leader(batch.calls);  // the first choice may have been cancelled
  for (const auto& [member, call] : batch.calls) {
    if (result.status.ok() && call != receiver) {
      core().respond(*call, {.is_empty = true});
      continue;
    }
    Packet whole = result.share();
    whole.context = packet_of(*call).context;
    mark_shared_batch(whole);
    core().respond(*call, packet_response(std::move(whole)));
  }
}

void StepBatcher::send_rows_of_result(const PendingBatch& batch, const Packet& result) {
  std::vector<Tensors> parts;  // by output, and then by member
  parts.reserve(result.tensors.size());
  for (const Tensor& output : result.tensors) parts.push_back(split_rows(output, batch.counts));
  for (std::size_t position = 0; position < batch.members.size(); ++position) {
    const auto call = batch.calls.find(batch.members[position]);
    if (call == batch.calls.end()) continue;
    Packet own = result.envelope();
    own.context = packet_of(*call->second).context;
    if (own.rows != 0) own.rows = static_cast<std::uint32_t>(batch.counts[position]);
    for (Tensors& output : parts) own.tensors.push_back(std::move(output[position]));
    core().respond(*call->second, packet_response(std::move(own)));
  }
}

}  // namespace pyruntime
