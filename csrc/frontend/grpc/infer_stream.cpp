#include "frontend/grpc/infer_stream.h"

#include "base/utf8.h"
#include "codec/grpc_framing.h"
#include "codec/infer.h"
#include "codec/protobuf.h"
#include "engine/engine.h"

namespace pyruntime {
namespace {

// Open requests share a window, in which 1,024 fit. A small request of a sequence takes a smaller
// share, because those that wait for a slot must not keep us from reading the END that would free
// it. Past 1,024, each also counts for a response, since all may have to wait for the first.
constexpr std::size_t max_open_requests = 1024;
constexpr std::size_t window_bytes = std::size_t{256} << 20;
constexpr std::size_t full_share = window_bytes / max_open_requests;
constexpr std::size_t request_overhead = 2048;
constexpr std::size_t max_ready_bytes = 1 << 20;

// ModelStreamInferResponse.
constexpr protobuf::Tag error_message_field = protobuf::tag(1);
constexpr protobuf::Tag infer_response_field = protobuf::tag(2);

// The size of a response, as far as the signature tells.
// The cap on elements only keeps the sum from overflowing.
std::size_t declared_weight(const Signature& signature) {
  std::size_t bytes = 0;
  for (const TensorSpec& output : signature.outputs) {
    const std::size_t elements = std::min(element_count(output.dims).value_or(0), full_share);
    bytes += elements * element_size(output.type);
  }
  return bytes;
}

// Read apart from the rest, so that the error for a bad request can still say whose it is.
std::string request_id(std::string_view message) {
  std::string_view id;
  for (protobuf::Reader reader(message); reader.has_more();) {
    const protobuf::Field field = reader.field();
    if (field.tag == protobuf::infer::id) id = field.bytes;
  }
  return checked_text(id, "id");
}

// Clients take an empty message for success, and drop the stream at one that is not UTF-8.
std::string error_text(const Status& status) {
  if (status.message.empty()) return "the request failed with no message";
  return is_utf8(status.message) ? status.message : percent_encode(status.message);
}

// The length is a varint padded to five bytes, so that the tensors after it need not be moved.
template <typename PutBody>
void put_infer_response(SplicedBytes& bytes, PutBody put_body) {
  constexpr std::size_t length_bytes = 5;
  std::string& out = bytes.text();
  protobuf::put_varint(out, infer_response_field);
  const std::size_t start = out.size();
  out.append(length_bytes, '\0');
  const std::size_t before = bytes.size();
  put_body();
  std::size_t length = bytes.size() - before;
  for (std::size_t i = 0; i < length_bytes; ++i, length >>= 7) {
    out[start + i] = static_cast<char>((length & 0x7F) | (i + 1 < length_bytes ? 0x80 : 0));
  }
}

void put_final_flag(std::string& out, bool is_final) {
  protobuf::put_nested(out, protobuf::infer::parameters, [&] {
    protobuf::put_bytes(out, protobuf::map_entry::key, "triton_final_response");
    protobuf::put_nested(out, protobuf::map_entry::value, [&] {
      protobuf::put_varint(out, protobuf::parameter::bool_param, is_final ? 1 : 0);
    });
  });
}

}  // namespace

InferStream::InferStream(Engine& engine, CallMetadata metadata, const SharedRegions* regions,
                         Transport& transport, std::shared_ptr<ConnectionQuota> connection)
    : engine_(engine),
      metadata_(std::move(metadata)),
      regions_(regions),
      transport_(transport),
      order_(std::make_shared<OrderThrottle>(std::move(connection))),
      request_quota_(engine.core().common_quota()) {}

bool InferStream::takes_request(std::size_t next_bytes) const {
  // Wait for memory only behind ordered requests: a decoupled one may need a later request to end.
  const std::size_t needed = request_quota_->bytes() + next_bytes + request_overhead_bytes;
  const bool risks_refusal =
      is_model_busy() || (!ordered_.empty() && needed > request_quota_->capacity());
  if (ready_bytes_ >= max_ready_bytes || (can_pause_reading() && risks_refusal)) return false;
  return open_.size() < max_open_requests ||
         window_used_ + open_.size() * largest_response_ < window_bytes;
}

// Whether one of its requests will end even if no more are read.
bool InferStream::can_pause_reading() const {
  return outside_sequences_ != 0 || (!open_.empty() && !sequences_.needs_more_requests());
}

void InferStream::submit(BufferRef message, Reservation reservation) {
  const Tag tag = ++last_tag_;
  OpenRequest& open = open_[tag];
  open.window_share = full_share;
  const std::size_t bytes = message.size() + request_overhead;
  Status refusal;
  DecodedRequest target;  // only its model and its context
  try {
    open.id = request_id(message.view());
    DecodedRequest decoded = metadata_.decode(std::move(message), engine_.pool());
    decoded.request.reservation = std::move(reservation);
    if (is_sequence(decoded.request.context->sequence_id)) {
      target = {decoded.model, decoded.version, {decoded.request.context, {}, {}}, {}};
    }
    InferContext& infer_context = open.infer_context.emplace(engine_, std::move(decoded), regions_);
    const Model& model = infer_context.model();
    if (request_quota_ != model.model_quota()) request_quota_ = model.model_quota();
    last_request_bytes_ = bytes;
    open.is_decoupled = model.signature().is_decoupled;
    if (model.is_stateful() && is_sequence(infer_context.request().context->sequence_id)) {
      open.is_in_sequence = true;
      open.window_share = std::min(open.window_share, bytes);
      if (!open.is_decoupled) {
        largest_response_ = std::max(largest_response_, declared_weight(model.signature()));
      }
    }
    metadata_.apply(infer_context, true);
    Request& request = infer_context.request();
    request.rank = tag;
    if (open.is_decoupled || model.is_stateful()) {  // an earlier request may need this one to end
      request.throttle = order_->quota;
    } else {
      request.throttle = order_;
    }
    open.call = infer_context.submit(*this, tag);
    if (!open.is_in_sequence) {
      ++outside_sequences_;
    } else {
      open.sequence = sequences_.on_request(model, *target.request.context);
      // A decoupled model may keep a request open until the next one comes.
      if (open.is_decoupled) sequences_.on_response(std::exchange(open.sequence, {}));
    }
  } catch (const Error& error) {
    open.infer_context.reset();
    refusal = error.status();
    if (refusal.code == Code::unavailable && target.request.context) end_sequence(target);
  }
  window_used_ += open.window_share;
  if (!open.is_decoupled) ordered_.push_back(tag);
  if (!refusal.ok()) accept(tag, {.status = std::move(refusal)});
}

void InferStream::refuse(const RefusedRequest& request) {
  const Status& why = request.why();
  const std::optional<std::string_view> envelope = request.envelope();
  if (!envelope) throw Error(why.code, why.message);
  const Tag tag = ++last_tag_;
  OpenRequest& open = open_[tag];
  try {
    open.id = request_id(*envelope);
    Storage heap;
    end_sequence(metadata_.decode(copy_message(*envelope, heap), heap));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it reaches no model, so it ends nothing
  }
  window_used_ += open.window_share = full_share;
  ordered_.push_back(tag);
  accept(tag, {.status = why});
}

// The requests behind a refused one are already on their way, and its model must not see a gap.
void InferStream::end_sequence(const DecodedRequest& refused) {
  const Context& context = *refused.request.context;
  if (!is_sequence(context.sequence_id)) return;
  try {
    engine_.core().abandon(*engine_.find(refused.model, refused.version, context),
                           context.sequence_id);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): no model has the sequence
  }
}

const std::shared_ptr<ModelQuota>& InferStream::model_quota(const OpenRequest& open) const {
  return open.infer_context ? open.infer_context->model().model_quota()
                            : engine_.core().common_quota();
}

void InferStream::on_response(Tag tag, Response response) {
  accept(tag, std::move(response));
  transport_.on_responses();
}

void InferStream::accept(Tag tag, Response response) {
  OpenRequest& open = open_.at(tag);
  if (response.is_final && std::exchange(open.call, 0) != 0) {
    if (!open.is_in_sequence) --outside_sequences_;
    sequences_.on_response(open.sequence);
  }
  if (!open.is_decoupled) {
    largest_response_ = std::max(largest_response_, response.weight());
    // It is not yet the client's to read, so it must not hold back the model that owes the first.
    if (tag != ordered_.front()) {
      open.early_reservation = {model_quota(open), Reservation::Kind::work, response.weight()};
      order_->early_bytes += open.early_reservation.bytes();
    }
    open.early = std::move(response);
    for (; !ordered_.empty(); ordered_.pop_front()) {
      std::optional<Response>& first = open_.at(ordered_.front()).early;
      if (!first) break;
      push(ordered_.front(), std::move(*first));
    }
    if (!ordered_.empty()) order_->first = ordered_.front();
    return;
  }
  // A transport that keeps up takes each response at once, however large, and pauses nobody.
  if (open.call != 0 && ready_bytes_ >= max_ready_bytes && !std::exchange(open.is_paused, true)) {
    engine_.pause(open.call);
    paused_.push_back(tag);
  }
  push(tag, std::move(response));
}

void InferStream::push(Tag tag, Response response) {
  OpenRequest& open = open_.at(tag);
  const std::size_t bytes = response.weight();
  order_->early_bytes -= open.early_reservation.bytes();
  open.early_reservation.resize(0);
  ready_bytes_ += bytes;
  ready_.push_back({tag, std::move(response), {model_quota(open), order_->quota, bytes}});
}

void InferStream::resume_senders() {
  for (const Tag tag : paused_) {
    const auto found = open_.find(tag);
    if (found == open_.end() || found->second.call == 0) continue;
    found->second.is_paused = false;
    engine_.resume(found->second.call);
  }
  paused_.clear();
}

bool InferStream::next(SplicedBytes& out) {
  const std::size_t start = out.size();
  while (!ready_.empty() && out.size() == start) {
    auto [tag, response, reservation] = std::move(ready_.front());
    ready_.pop_front();
    ready_bytes_ -= response.weight();
    if (ready_.empty()) resume_senders();
    const bool is_final = response.is_final;
    write(open_.at(tag), std::move(response), out);
    if (response_quota_ != reservation.model_quota()) response_quota_ = reservation.model_quota();
    if (!is_final) continue;
    window_used_ -= open_.extract(tag).mapped().window_share;
  }
  return out.size() > start;
}

void InferStream::write(OpenRequest& open, Response response, SplicedBytes& out) const {
  const bool is_final = response.is_final;
  if (response.status.ok() && open.infer_context) {
    if (!response.is_empty) {
      open.infer_context->prepare(response);
    } else if (!open.infer_context->format().wants_empty_final) {
      return;
    }
  }
  if (response.status.ok() && open.infer_context) {
    const std::size_t start = out.text().size();
    try {
      put_infer_response(out, [&] {
        encode_infer_proto(open.infer_context->header(), response, out);
        put_final_flag(out.text(), is_final);
      });
      return;
    } catch (const Error& error) {
      out.cut_back(start);
      response.status = error.status();
    }
  }
  if (metadata_.ends_on_error) throw Error(response.status.code, response.status.message);
  protobuf::put_bytes(out.text(), error_message_field, error_text(response.status));
  put_infer_response(out, [&] {
    if (open.infer_context) {
      encode_infer_proto(open.infer_context->header(), {}, out);
    } else {
      protobuf::put_bytes(out.text(), protobuf::infer::id, open.id);
    }
    put_final_flag(out.text(), is_final);
  });
}

void InferStream::cancel() {
  for (const auto& [tag, open] : open_) {
    if (open.call != 0) engine_.cancel(open.call);
  }
  open_.clear();
  window_used_ = outside_sequences_ = 0;
  sequences_ = {};
  ordered_.clear();
  order_->early_bytes = 0;
  ready_.clear();
  ready_bytes_ = 0;
  paused_.clear();
}

}  // namespace pyruntime
