#include "frontend/grpc/call.h"

#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include "base/text.h"
#include "codec/infer.h"
#include "engine/engine.h"
#include "frontend/seldon_headers.h"

namespace pyruntime {
namespace {

constexpr std::string_view infer_path = "/inference.GRPCInferenceService/ModelInfer";
constexpr std::string_view stream_infer_path = "/inference.GRPCInferenceService/ModelStreamInfer";

constexpr std::size_t max_unsent_bytes = 256 << 10;  // past this, no further message is written
constexpr std::size_t min_compressed_bytes = 1024;   // a shorter one fits in one packet anyway

}  // namespace

GrpcCall::~GrpcCall() {
  if (call_ != 0) engine_.cancel(call_);
}

// Runs one step of a call that has not ended, and ends it if the step throws.
template <typename Step>
void GrpcCall::attempt(Step step) {
  if (status_) return;
  try {
    step();
  } catch (const Error& error) {
    end(error.status());
  } catch (const std::bad_alloc&) {
    end({Code::unavailable, "the server has no memory for this request"});
  }
}

void GrpcCall::on_header(std::string_view name, std::string_view value) {
  attempt([&] { read_header(name, value); });
}

void GrpcCall::read_header(std::string_view name, std::string_view value) {
  if (name == ":path") {
    path_ = value;
  } else if (name == "content-type") {
    has_grpc_content_ = value.starts_with("application/grpc");
  } else if (name == "grpc-timeout") {
    const std::optional<Duration> timeout = parse_grpc_timeout(value);
    if (!timeout) refuse("grpc-timeout is '", value, "'; expected the like of '250m'");
    deadline_ = after(Engine::now(), *timeout);
  } else if (name == "grpc-encoding") {
    request_encoding_ = value;
  } else if (name == "grpc-accept-encoding") {
    if (settings_.compresses && reply_encoding_.empty()) reply_encoding_ = choose_encoding(value);
  } else if (settings_.guard != nullptr && settings_.guard->secret_names.contains(name)) {
    secrets_[std::string(name)] = value;
  } else if (!name.starts_with(':') && name != "te") {
    metadata_.read(name, value);
    if (settings_.forwards_metadata && connection_.forwards(name)) metadata_.forward(name, value);
  }
}

void GrpcCall::check_keys(const GrpcGuard& guard) const {
  if (!guard.restricts_inference && (path_ == infer_path || path_ == stream_infer_path)) return;
  if (const std::string refusal = guard.refusal(path_, secrets_); !refusal.empty()) {
    throw Error(Code::unavailable, refusal);
  }
}

void GrpcCall::on_headers_end() {
  attempt([&] {
    if (!has_grpc_content_) {
      http_status_ = "415";
      refuse("expected content-type application/grpc");
    }
    if (settings_.guard != nullptr) check_keys(*settings_.guard);
    if (path_ == infer_path) {
      method_ = Method::infer;
      return;
    }
    if (path_ == stream_infer_path) {
      stream_ = std::make_unique<InferStream>(engine_, metadata_, settings_.regions,
                                              static_cast<InferStream::Transport&>(*this),
                                              connection_.quota());
      method_ = Method::stream_infer;
    } else if (transport_.on_open(id_, path_, metadata_.model)) {
      reply_encoding_ = {};
      method_ = Method::python;
    } else {
      throw Error(Code::unsupported, text("method ", path_, " is not supported"));
    }
    deadline_timer_.set(engine_.core().timers(), deadline_, [this] {
      end({Code::deadline_exceeded, "the deadline passed before the call ended"});
    });
  });
}

void GrpcCall::on_data(std::string_view bytes) {
  if (is_draining_ && stream_) return;
  attempt([&] {
    bytes_in_ += bytes.size();
    const std::string_view rest = backlog_.empty() ? fill_reader(bytes) : bytes;
    if (rest.empty()) return;
    if (is_unary()) refuse(path_, " takes one message, and got more");
    backlog_.append(rest);
    count_backlog();
  });
}

// Returns the bytes that the reader leaves.
std::string_view GrpcCall::read_message(std::string_view bytes) {
  const std::string_view rest = reader_.read(bytes, engine_.pool());
  if (refused_) refused_->read(bytes.substr(0, bytes.size() - rest.size()));
  return rest;
}

std::string_view GrpcCall::fill_reader(std::string_view bytes) {
  std::string_view rest = read_message(bytes);
  if (reader_.needs_room() && (!stream_ || wants_message())) {
    admit_message();
    rest = read_message(rest);
  }
  if (rest.size() < bytes.size()) connection_.on_consumed(id_, bytes.size() - rest.size());
  return rest;
}

void GrpcCall::refill_reader() {
  if (backlog_.empty() && !reader_.needs_room()) return;
  // Otherwise a large message's own bytes would make it look as if it were not alone at its model.
  backlog_reservation_.resize(0);
  const std::string_view piece = backlog_.front();
  backlog_.consume(piece.size() - fill_reader(piece).size());
  count_backlog();
}

// Whether the reader could take more of the backlog.
bool GrpcCall::is_behind() const {
  return !backlog_.empty() && !reader_.is_whole() && !reader_.needs_room();
}

bool GrpcCall::catch_up() {
  if (!is_behind() || !connection_.may_copy(id_, backlog_.front().size())) return false;
  refill_reader();
  return true;
}

// The reader has the first bytes of a large message. On a stream, a refusal is only that request's
// error, unless the message is compressed and so cannot be identified.
void GrpcCall::admit_message() {
  const RequestHead head(is_served_by_python() || reader_.is_compressed() ? "" : reader_.head());
  const std::string_view model = head.model.empty() ? model_named_by(metadata_.model) : head.model;
  try {
    arriving_ = admit_arriving(engine_, model, head.version, reader_.size());
  } catch (const Error& error) {
    if (!stream_ || reader_.is_compressed()) throw;
    refused_ = std::make_unique<RefusedRequest>(error.status());
    refused_->read(reader_.head());
    return reader_.skip();
  }
  reader_.make_room(engine_.pool());
}

// Flow control has already let the client send these bytes. On a stream of inference requests they
// count against the limit, but are never refused.
void GrpcCall::count_backlog() {
  if (!stream_) {
    if (!backlog_reservation_.model_quota()) {
      backlog_reservation_ = {engine_.core().common_quota(), Reservation::Kind::arriving};
    }
    backlog_reservation_.resize(std::min(backlog_reservation_.bytes(), backlog_.size()));
    if (backlog_.size() > max_unreserved_grpc_bytes)
      backlog_reservation_.admit(backlog_.size(), "");
  } else if (backlog_reservation_.model_quota() == stream_->request_quota()) {
    backlog_reservation_.resize(backlog_.size());
  } else {
    backlog_reservation_ = {stream_->request_quota(), Reservation::Kind::arriving, backlog_.size()};
  }
}

void GrpcCall::count_output(std::size_t bytes) {
  if (bytes == 0 || !(stream_ || infer_context_)) return unread_.resize(0);
  const auto& model_quota =
      stream_ ? stream_->response_quota() : infer_context_->model().model_quota();
  if (unread_.model_quota() != model_quota) unread_ = {model_quota, connection_.quota()};
  unread_.resize(bytes);
}

bool GrpcCall::check_for_stall(Instant now, ClientWait reading) {
  const bool is_sending = stream_ ? !reader_.is_whole() && arriving_.bytes() != 0
                                  : !is_half_closed_ && arriving_.bytes() + taken_.bytes() != 0;
  ClientWait wait = ClientWait::none;
  if (is_sending || (is_served_by_python() && !backlog_.empty())) wait = ClientWait::send;
  if (unread_.bytes() != 0 && !unsent().empty()) wait = reading;
  // All four are asked, because each answers for the time since it was last asked.
  const std::array blocked{arriving_.has_blocked_others(), taken_.has_blocked_others(),
                           unread_.has_blocked_others(), backlog_reservation_.has_blocked_others()};
  const std::size_t moved = bytes_out_ + (wait == ClientWait::read_message ? 0 : bytes_in_);
  const StallVerdict verdict = stall_detector_.check(now, wait, static_cast<std::int64_t>(moved),
                                                     std::ranges::count(blocked, true) != 0);
  // A call that is merely silent is left to its deadline.
  if (verdict != StallVerdict::stalled) return wait != ClientWait::none;
  out_.clear();
  unread_.resize(0);
  status_.reset();
  end({Code::unavailable, text("the server is overloaded, and this call's client has neither sent "
                               "nor read for ",
                               stall_detector_.slow_seconds(), " s")});
  return false;
}

bool GrpcCall::advance() {
  bool has_progressed = false;
  attempt([&] {
    const auto put_response = [&] {
      return stream_ && can_write() && put_message([&] { return stream_->next(out_); });
    };
    while (put_response() || take_message() || catch_up()) has_progressed = true;
    if (!stream_ || !is_input_over_ || !stream_->is_idle() || is_deflating_) return;
    if (is_draining_) throw Error(Code::unavailable, "the server is shutting down");
    end({});
  });
  return has_progressed;
}

bool GrpcCall::wants_message() const {
  if (is_inflating_) return false;
  switch (method_) {
    case Method::infer:
      return is_half_closed_ && !is_input_over_;
    case Method::stream_infer:
      return !is_input_over_ &&
             stream_->takes_request(arriving_.bytes() == 0 ? reader_.size() : 0) &&
             (out_.empty() || !stream_->is_model_busy());
    case Method::python:
      return is_python_reading_ && can_write();
    case Method::unknown:
      break;
  }
  return false;
}

bool GrpcCall::take_message() {
  if (!wants_message()) return false;
  if (reader_.needs_room()) refill_reader();
  if (!is_unary() && !reader_.is_whole()) {
    if (!is_behind()) on_no_message();
    return false;
  }
  is_input_over_ = is_unary();
  const bool is_compressed = reader_.is_compressed();
  BufferRef message = reader_.take();
  taken_ = std::move(arriving_);
  if (refused_) {
    stream_->refuse(*std::exchange(refused_, nullptr));
  } else if (is_compressed) {
    check_encoding(request_encoding_);
    is_inflating_ = true;
    transport_.inflate(id_, request_encoding_, std::move(message));
  } else {
    deliver(std::move(message));
  }
  refill_reader();
  return true;
}

// The call wants a message and has no whole one. Notes whether another can still come.
void GrpcCall::on_no_message() {
  if (is_draining_ && stream_) {
    is_input_over_ = true;
  } else if (is_half_closed_) {
    if (!reader_.is_empty()) reader_.refuse_unfinished();
    is_input_over_ = true;
    if (std::exchange(is_python_reading_, false)) transport_.on_message(id_, std::nullopt);
  } else {
    connection_.on_input_wanted();
  }
}

void GrpcCall::on_inflated(BufferRef message) {
  attempt([&] {
    is_inflating_ = false;
    deliver(std::move(message));
  });
  advance();
}

void GrpcCall::deliver(BufferRef message) {
  if (stream_) {
    stream_->submit(std::move(message), std::move(taken_));
  } else if (is_unary()) {
    infer(std::move(message));
  } else {
    is_python_reading_ = false;
    transport_.on_message(id_, message.view());
  }
}

void GrpcCall::infer(BufferRef message) {
  DecodedRequest decoded = metadata_.decode(std::move(message), engine_.pool());
  decoded.request.reservation = std::move(taken_);
  decoded.request.throttle = connection_.quota();
  infer_context_ = std::make_unique<InferContext>(engine_, std::move(decoded), settings_.regions);
  InferContext& infer_context = *infer_context_;
  try {
    infer_context.require_one_response("ModelInfer RPC");
    metadata_.apply(infer_context, false);
    call_ = infer_context.submit(*this, 0, deadline_);
  } catch (const Error&) {
    infer_context_.reset();  // it holds the request, and the client may never read the refusal
    throw;
  }
}

void GrpcCall::on_response(std::uint64_t, Response response) {
  call_ = 0;
  InferContext& infer_context = *infer_context_;
  infer_context.prepare(response);
  if (!response.status.ok()) return end(response.status);
  attempt([&] {
    out_.text().reserve(small_reply_bytes);
    put_message([&] {
      encode_infer_proto(infer_context.header(), response, out_);
      return true;
    });
  });
}

void GrpcCall::write(std::string_view message) {
  const auto append = [&] {
    out_.text() += message;
    return true;
  };
  attempt([&] { put_message(append); });
}

void GrpcCall::on_deflated(BufferRef message) {
  attempt([&] {
    is_deflating_ = false;
    const auto append = [&] {
      out_.append(message);
      return true;
    };
    put_message(append, true);
  });
  advance();
}

bool GrpcCall::can_write() const { return !is_deflating_ && unsent().size() < max_unsent_bytes; }

// `encode` appends a message to `out_`, or says that it has none.
template <typename Encode>
bool GrpcCall::put_message(Encode encode, bool is_compressed) {
  out_.compact();
  std::string& text = out_.text();
  const std::size_t start = text.size();
  const std::size_t before = out_.size() + grpc_prefix_bytes;
  try {
    text.append(grpc_prefix_bytes, '\0');
    if (!encode()) {
      out_.cut_back(start);
      return false;
    }
    write_grpc_prefix(&text[start], out_.size() - before, is_compressed);
  } catch (...) {
    out_.cut_back(start);
    throw;
  }
  count_output(out_.held_bytes());
  if (!is_compressed && !reply_encoding_.empty() && out_.size() - before >= min_compressed_bytes) {
    is_deflating_ = true;
    transport_.deflate(id_, reply_encoding_, out_.pieces_since(start + grpc_prefix_bytes));
    out_.cut_back(start);
  } else if (is_unary()) {
    end({});
  } else {
    connection_.on_output(*this);
  }
  return true;
}

bool GrpcCall::on_sent(std::size_t bytes) {
  const bool has_freed = out_.consume(bytes);
  bytes_out_ += bytes;
  if (!out_.empty()) return has_freed;
  unread_.resize(0);
  if (is_unary()) return has_freed;
  out_.compact();
  if (out_.text().capacity() > 2 * max_unsent_bytes) out_.clear();  // an idle stream holds little
  return has_freed;
}

void GrpcCall::end(const Status& status) {
  if (status_) return;
  status_ = status;
  reader_ = {};
  arriving_ = {};
  taken_ = {};
  backlog_ = {};
  refused_.reset();
  backlog_reservation_.resize(0);
  if (unsent().empty()) unread_.resize(0);
  deadline_timer_.clear();
  if (call_ != 0) engine_.cancel(std::exchange(call_, 0));
  if (stream_) stream_->cancel();
  connection_.on_output(*this);
}

}  // namespace pyruntime
