#include "frontend/http/infer_call.h"

#include <charconv>
#include <functional>
#include <new>

#include "codec/request_rules.h"
#include "frontend/seldon_headers.h"
#include "pool/owned_bytes.h"

namespace pyruntime {
namespace {

// Each takes the loop a little over 100 µs. pyruntime/graphs/codecs.py has the same limits.
constexpr std::size_t max_parsed_on_loop = 128 << 10;
constexpr std::size_t max_printed_on_loop = 32 << 10;  // of tensors

bool lies_within(std::string_view part, std::string_view whole) {
  return std::greater_equal()(part.data(), whole.data()) &&
         std::less()(part.data(), whole.data() + whole.size());
}

// Leaves large binary inputs in the body, for `place_inputs`. It does not refer to the body's
// block, whose count belongs to the loop's thread.
class BodyStorage final : public Storage {
 public:
  BodyStorage(std::string_view body, Storage& rest) : body_(body), rest_(rest) {}

  BufferRef allocate(std::size_t size) override { return rest_.allocate(size); }
  BufferRef copy(std::string_view bytes) override {
    if (bytes.size() < smallest_pooled_tensor || !lies_within(bytes, body_)) {
      return rest_.copy(bytes);
    }
    return owned_bytes(bytes, nullptr);
  }

 private:
  std::string_view body_;
  Storage& rest_;
};

}  // namespace

std::optional<std::size_t> json_size_of(std::optional<std::string_view> header,
                                        std::size_t body_size) {
  if (!header) return std::nullopt;
  std::size_t size = 0;
  const std::string_view digits = trimmed(*header);
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), size);
  if (error != std::errc() || end != digits.data() + digits.size() || size > body_size) {
    refuse("Inference-Header-Content-Length is ", quoted_text(digits),
           "; expected the size of the JSON that starts the body's ", body_size, " bytes");
  }
  return size;
}

void HttpInferCall::attempt(Step step) {
  if (!failure_.ok()) return;
  try {
    (this->*step)();
  } catch (const Error& error) {
    failure_ = error.status();
  } catch (const std::bad_alloc&) {
    failure_ = no_memory();
  }
}

// Attempts `work`, on a bulk thread if it is slow. `then` follows on the loop, even if that failed.
void HttpInferCall::run(Step work, bool is_slow, Step then) {
  is_off_loop_ = is_slow && failure_.ok();
  if (!is_off_loop_) {
    attempt(work);
    return (this->*then)();
  }
  engine_.bulk_jobs().start(
      [this, work] {
        if (!is_over_) attempt(work);
      },
      [self = shared_from_this(), then] {
        if (!self->is_over_) (*self.*then)();
      });
}

void HttpInferCall::start() {
  received_ = engine_.tracer().now_if_on();
  body_ = std::move(request_.body);
  reservation_ = std::move(request_.reservation);
  attempt(&HttpInferCall::read_head);
  if (!failure_.ok()) return engine_.flush_later(*this);
  const bool is_slow = json_size_.value_or(body_.size()) > max_parsed_on_loop;
  run(&HttpInferCall::decode, is_slow, &HttpInferCall::place_inputs);
}

void HttpInferCall::cancel() {
  is_over_ = true;
  if (call_ != 0) engine_.cancel(std::exchange(call_, 0));
  engine_.withdraw(*this);
}

void HttpInferCall::read_head() {
  json_size_ = json_size_of(request_.head.find("inference-header-content-length"), body_.size());
  if (const auto named = request_.head.find(seldon_model_header)) choose_model(*named, model_.name);
}

void HttpInferCall::decode() {
  Storage heap;
  BodyStorage storage(body_.view(), is_off_loop_ ? heap : engine_.pool());
  decoded_ = decode_infer_json(body_.view(), json_size_, storage);
}

// No two inputs may share a buffer, so only the largest that is aligned stays in the body.
void HttpInferCall::place_inputs() {
  if (!failure_.ok()) {
    try {  // An unknown model outranks a bad body. A good one may be for a replaced version.
      (void)engine_.look_up(model_.name, model_.version);
    } catch (const Error& error) {
      failure_ = error.status();
    }
    return engine_.flush_later(*this);
  }
  const auto is_in_body = [&](const Tensor& input) {
    return input.data.size() != 0 && lies_within(input.data.view(), body_.view());
  };
  const auto can_stay = [&](const Tensor& input) {
    const auto address = reinterpret_cast<std::uintptr_t>(input.data.data());
    // A raw input has no type yet. It ends with the body, so it is aligned for any that fits it.
    return body_.arena() != nullptr && is_in_body(input) &&
           (decoded_.is_raw || address % std::max<std::size_t>(element_size(input.type), 1) == 0);
  };
  Tensors& inputs = decoded_.request.inputs;
  const auto largest = std::ranges::max_element(
      inputs, {}, [&](const Tensor& input) { return can_stay(input) ? input.data.size() : 0; });
  std::size_t copied = 0;
  try {
    for (Tensor& input : inputs) {
      if (!is_in_body(input)) continue;
      const std::string_view bytes = input.data.view();
      if (&input == &*largest && can_stay(input)) {
        input.data = body_.slice(bytes.data() - body_.view().data(), bytes.size());
      } else {
        input.data = engine_.pool().allocate(bytes.size());
        copies_.emplace_back(bytes, input.data.data());
        copied += bytes.size();
      }
    }
  } catch (const std::bad_alloc&) {
    failure_ = no_memory();
  }
  run(&HttpInferCall::copy_inputs, copied > max_copied_on_loop, &HttpInferCall::submit);
}

void HttpInferCall::copy_inputs() {
  for (const auto& [bytes, target] : copies_) {
    bytes.copy(reinterpret_cast<char*>(target), bytes.size());
  }
}

void HttpInferCall::submit() {
  body_ = {};
  attempt(&HttpInferCall::call_model);
  if (!failure_.ok()) engine_.flush_later(*this);
}

void HttpInferCall::call_model() {
  const HttpHead& head = request_.head;
  decoded_.model = std::move(model_.name);
  decoded_.version = std::move(model_.version);
  decoded_.request.reservation = std::move(reservation_);
  if (!request_.forwarded.empty()) {
    forward_header_pairs(decoded_.request, std::move(request_.forwarded));
  }
  InferContext& context = infer_context_.emplace(engine_, std::move(decoded_), regions_);
  context.require_one_response();
  if (engine_.tracer().is_on()) {
    context.arrival() = {Protocol::http, received_,
                         std::string(head.find("traceparent").value_or("")),
                         std::string(head.find("tracestate").value_or(""))};
  }
  if (context.model().reads_headers()) {
    Headers headers;
    head.for_each([&](auto name, auto value) { headers.emplace_back(to_lower(name), value); });
    context.give_headers(std::move(headers), false);
  }
  call_ = context.submit(*this, 0);
}

InferContext& HttpInferCall::infer_context() {
  invariant(infer_context_.has_value());
  return *infer_context_;  // NOLINT(bugprone-unchecked-optional-access)
}

void HttpInferCall::on_response(std::uint64_t, Response response) {
  call_ = 0;
  infer_context().prepare(response);
  if (!response.status.ok()) failure_ = response.status;
  response_ = std::move(response);
  // At once, because the model must not go on while its responses fill its quota.
  unencoded_ = {infer_context().model().model_quota(), nullptr, response_.weight()};
  engine_.flush_later(*this);
}

void HttpInferCall::flush() {
  if (!failure_.ok()) return finish();
  std::size_t printed = 0;
  std::size_t binary = 0;
  std::size_t kept_by_tail = 0;
  for (const Tensor& output : response_.outputs) {
    const bool is_binary = infer_context().format().is_binary(output.name);
    (is_binary ? binary : printed) += output.data.size();
    if (is_binary) kept_by_tail += output.data.block_size();
  }
  reply_.coding = preferred_coding(request_.head.find("accept-encoding").value_or(""));
  // The memory limit counts an unread reply at its own size, so it must not keep far more.
  has_tail_ = binary > max_copied_body_bytes && kept_by_tail < 2 * binary &&
              reply_.coding.empty() && owner_.takes_tail();
  const bool is_slow = printed > max_printed_on_loop || (!has_tail_ && binary > max_copied_on_loop);
  run(&HttpInferCall::encode, is_slow, &HttpInferCall::finish);
}

void HttpInferCall::encode() {
  const ReplyHeader header = infer_context().header();
  const ReplyFormat& format = infer_context().format();
  std::optional<std::size_t> json_size;
  reply_.body.reserve(small_reply_bytes);
  if (has_tail_) {
    encode_infer_json_part(header, format, response_, reply_.body);
    json_size = reply_.body.size();
  } else {
    json_size = encode_infer_json(header, format, response_, reply_.body);
  }
  if (json_size) {
    reply_.headers = text("Content-Type: application/octet-stream\r\n",
                          "Inference-Header-Content-Length: ", *json_size, "\r\n");
  } else {
    reply_.headers = json_content_type;
  }
  code_if_short(reply_);
}

// All that the call holds goes before the owner hears, since that may destroy it.
void HttpInferCall::finish() {
  HttpReply reply = failure_.ok() ? std::move(reply_) : error_reply(failure_);
  bool needs_pass = !failure_.ok();  // a refusal may end a sequence that a shutdown waits for
  for (Tensor& output : response_.outputs) {
    needs_pass |= output.data.arena() != nullptr;  // its worker learns that the block is free
    if (has_tail_ && failure_.ok() && infer_context().format().is_binary(output.name)) {
      reply.tail.push_back(std::move(output.data));
    }
  }
  if (infer_context_) {
    for (const auto& [name, value] : infer_context_->reply_headers()) {
      reply.headers.append(name).append(": ").append(value).append("\r\n");
    }
  }
  is_over_ = true;
  infer_context_.reset();
  decoded_.request = {};
  response_.outputs.clear();
  body_ = {};
  reservation_ = {};
  unencoded_ = {};
  Engine& engine = engine_;
  owner_.on_reply(std::move(reply));
  if (needs_pass) engine.run_pass();
}

}  // namespace pyruntime
