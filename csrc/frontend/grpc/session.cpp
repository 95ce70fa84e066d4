#include "frontend/grpc/session.h"

#include <nghttp2/nghttp2.h>

#include <algorithm>
#include <array>
#include <new>

namespace pyruntime {
namespace {

constexpr std::uint32_t max_streams = 1024;
// What a client may send ahead of what its call has taken. That is more than a socket holds, so a
// call that keeps up never makes it wait. The connection's own window is given back at once.
constexpr std::int32_t stream_window_bytes = 8 << 20;
constexpr std::int32_t connection_window_bytes = 1 << 30;
constexpr std::size_t max_remembered_names = 256;
constexpr std::uint32_t max_frame_bytes = (1 << 24) - 1;
constexpr std::size_t max_reply_header_bytes = 128 << 10;  // all that is echoed, and a status
constexpr std::size_t frame_header_bytes = 9;
constexpr std::size_t min_direct_bytes = 32 << 10;  // below this a copy is cheaper than a read

std::string_view view(const std::uint8_t* bytes, std::size_t size) {
  return {reinterpret_cast<const char*>(bytes), size};
}

// libnghttp2 copies the text when it is submitted, and never writes to it.
nghttp2_nv header(std::string_view name, std::string_view value) {
  const auto bytes = [](std::string_view part) {
    return reinterpret_cast<std::uint8_t*>(const_cast<char*>(part.data()));
  };
  return {bytes(name), bytes(value), name.size(), value.size(), NGHTTP2_NV_FLAG_NONE};
}

// For text that outlives the frame, and need not be copied.
nghttp2_nv fixed_header(std::string_view name, std::string_view value) {
  nghttp2_nv field = header(name, value);
  field.flags = NGHTTP2_NV_FLAG_NO_COPY_NAME | NGHTTP2_NV_FLAG_NO_COPY_VALUE;
  return field;
}

// A status as headers, which point into this object.
class StatusFields {
 public:
  explicit StatusFields(const Status& status)
      : code_(std::to_string(grpc_code(status.code))),
        message_(percent_encode(shorten_status(status.message))) {}

  nghttp2_nv code() const { return header("grpc-status", code_); }
  nghttp2_nv message() const { return header("grpc-message", message_); }

 private:
  std::string code_;
  std::string message_;
};

// One for all of a thread's sessions, so that its pages stay warm and an idle connection has none.
std::string& shared_write_buffer() {
  thread_local std::string shared;
  return shared;
}

bool ends_stream(const nghttp2_frame& frame) {
  return (frame.hd.type == NGHTTP2_HEADERS || frame.hd.type == NGHTTP2_DATA) &&
         (frame.hd.flags & NGHTTP2_FLAG_END_STREAM) != 0;
}

bool opens_stream(const nghttp2_frame& frame) {
  return frame.hd.type == NGHTTP2_HEADERS && frame.headers.cat == NGHTTP2_HCAT_REQUEST;
}

}  // namespace

// libnghttp2's side of the session. It is C, so nothing may be thrown through it.
struct GrpcSession::Callbacks {
  static GrpcSession& self(void* user) { return *static_cast<GrpcSession*>(user); }

  static int begin_frame(nghttp2_session*, const nghttp2_frame_hd* frame, void* user) noexcept {
    const bool is_unpadded_data =
        frame->type == NGHTTP2_DATA && (frame->flags & NGHTTP2_FLAG_PADDED) == 0;
    self(user).frame_stream_ = frame->stream_id;
    self(user).frame_unread_ = is_unpadded_data ? frame->length : 0;
    return 0;
  }

  static int begin_headers(nghttp2_session*, const nghttp2_frame* frame, void* user) noexcept {
    GrpcSession& owner = self(user);
    owner.http2_guard_.on_header_block();
    if (opens_stream(*frame) && !owner.is_draining_) {
      const StreamId id = frame->hd.stream_id;
      GrpcCall::Connection& connection = owner;
      owner.calls_.try_emplace(id, id, owner.engine_, owner.transport_, connection,
                               owner.settings_);
    }
    return 0;
  }

  static int header_field(nghttp2_session*, const nghttp2_frame* frame, const std::uint8_t* name,
                          std::size_t name_size, const std::uint8_t* value, std::size_t value_size,
                          std::uint8_t, void* user) noexcept {
    Http2Guard& guard = self(user).http2_guard_;
    guard.on_header_field(name_size + value_size);
    if (guard.verdict() == Http2Guard::Verdict::close) return NGHTTP2_ERR_CALLBACK_FAILURE;
    if (GrpcCall* call = opens_stream(*frame) ? self(user).find(frame->hd.stream_id) : nullptr) {
      call->on_header(view(name, name_size), view(value, value_size));
    }
    return 0;
  }

  static int data_chunk(nghttp2_session* session, std::uint8_t, StreamId id,
                        const std::uint8_t* bytes, std::size_t size, void* user) noexcept {
    self(user).frame_unread_ -= std::min(size, self(user).frame_unread_);
    if (GrpcCall* call = self(user).find(id)) {
      call->on_data(view(bytes, size));
      if (!call->is_unary()) self(user).wake(id);
    }
    return nghttp2_session_consume_connection(session, size);
  }

  static int frame_received(nghttp2_session*, const nghttp2_frame* frame, void* user) noexcept {
    if (frame->hd.type == NGHTTP2_PING && (frame->hd.flags & NGHTTP2_FLAG_ACK) == 0) {
      self(user).on_client_ping();
    } else if (GrpcCall* call = self(user).find(frame->hd.stream_id)) {
      if (opens_stream(*frame)) call->on_headers_end();
      if (ends_stream(*frame)) {
        call->on_half_close();
        self(user).wake(call->id());
      }
    }
    return 0;
  }

  // A client that was answered early is told to stop sending.
  static int frame_sent(nghttp2_session* session, const nghttp2_frame* frame, void* user) noexcept {
    const StreamId id = frame->hd.stream_id;
    if (frame->hd.type == NGHTTP2_HEADERS || frame->hd.type == NGHTTP2_DATA) {
      self(user).keepalive_.on_sent();
    }
    if (frame->hd.type == NGHTTP2_RST_STREAM && frame->rst_stream.error_code != NGHTTP2_NO_ERROR) {
      self(user).http2_guard_.on_reset(Engine::now());
    }
    if (ends_stream(*frame) && nghttp2_session_get_stream_remote_close(session, id) == 0) {
      return nghttp2_submit_rst_stream(session, NGHTTP2_FLAG_NONE, id, NGHTTP2_NO_ERROR);
    }
    return 0;
  }

  static int stream_closed(nghttp2_session*, StreamId id, std::uint32_t, void* user) noexcept {
    self(user).on_close(id);
    return 0;
  }

  static ssize_t measure_data(nghttp2_session* session, StreamId id, std::uint8_t*,
                              std::size_t limit, std::uint32_t* flags, nghttp2_data_source* source,
                              void*) noexcept {
    const GrpcCall& call = *static_cast<GrpcCall*>(source->ptr);
    const std::size_t unsent = call.unsent().size();
    const std::optional<Status>& status = call.status();
    if (unsent == 0 && !status) return NGHTTP2_ERR_DEFERRED;
    *flags |= NGHTTP2_DATA_FLAG_NO_COPY;
    if (unsent > limit || !status) return static_cast<ssize_t>(std::min(unsent, limit));
    *flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
    if (submit_status(session, id, *status) != 0) return NGHTTP2_ERR_CALLBACK_FAILURE;
    return static_cast<ssize_t>(unsent);
  }

  static int submit_status(nghttp2_session* session, StreamId id, const Status& status) {
    if (status.ok()) {
      const nghttp2_nv trailer = fixed_header("grpc-status", "0");
      return nghttp2_submit_trailer(session, id, &trailer, 1);
    }
    const StatusFields fields(status);
    const std::array trailers{fields.code(), fields.message()};
    return nghttp2_submit_trailer(session, id, trailers.data(), trailers.size());
  }

  static int send_data(nghttp2_session*, nghttp2_frame*, const std::uint8_t* frame_header,
                       std::size_t size, nghttp2_data_source* source, void* user) noexcept {
    GrpcCall& call = *static_cast<GrpcCall*>(source->ptr);
    std::string& out = self(user).out_;
    out.append(view(frame_header, frame_header_bytes));
    while (size != 0) {
      const std::string_view piece = call.unsent().front().substr(0, size);
      out.append(piece);
      size -= piece.size();
      self(user).has_freed_tensors_ |= call.on_sent(piece.size());
    }
    if (!call.status()) self(user).wake(call.id());  // it can write again
    return out.size() < self(user).slice_bytes() ? 0 : NGHTTP2_ERR_PAUSE;
  }

  static nghttp2_session* open(GrpcSession& user) {
    nghttp2_session_callbacks* callbacks = nullptr;
    nghttp2_option* option = nullptr;
    nghttp2_session* session = nullptr;
    if (nghttp2_session_callbacks_new(&callbacks) == 0 && nghttp2_option_new(&option) == 0) {
      nghttp2_session_callbacks_set_on_begin_frame_callback(callbacks, begin_frame);
      nghttp2_session_callbacks_set_on_begin_headers_callback(callbacks, begin_headers);
      nghttp2_session_callbacks_set_on_header_callback(callbacks, header_field);
      nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, data_chunk);
      nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, frame_received);
      nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, frame_sent);
      nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, stream_closed);
      nghttp2_session_callbacks_set_send_data_callback(callbacks, send_data);
      nghttp2_option_set_no_closed_streams(option, 1);
      nghttp2_option_set_max_send_header_block_length(option, max_reply_header_bytes);
      nghttp2_option_set_no_auto_window_update(option, 1);
#if NGHTTP2_VERSION_NUM >= 0x013200  // older versions have no such check
      // gRPC's clients send values that start or end with a space, and its servers take them.
      nghttp2_option_set_no_rfc9113_leading_and_trailing_ws_validation(option, 1);
#endif
      if (nghttp2_session_server_new2(&session, callbacks, &user, option) != 0) session = nullptr;
    }
    nghttp2_option_del(option);
    nghttp2_session_callbacks_del(callbacks);
    if (session == nullptr) throw std::bad_alloc();
    return session;
  }
};

GrpcSession::GrpcSession(Engine& engine, GrpcTransport& transport, GrpcSettings settings)
    : engine_(engine),
      transport_(transport),
      settings_(settings),
      quota_(std::make_shared<ConnectionQuota>(engine.core().memory_limiter())),
      session_(Callbacks::open(*this), nghttp2_session_del),
      out_(shared_write_buffer()),
      keepalive_(settings.keepalive, Engine::now()) {
  settings_.sends_pieces = true;
  const std::array<nghttp2_settings_entry, 4> limits{{
      {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, max_streams},
      {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, stream_window_bytes},
      {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, max_frame_bytes},
      {NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE, Http2Guard::max_header_bytes},
  }};
  nghttp2_session* session = session_.get();
  is_broken_ =
      nghttp2_submit_settings(session, NGHTTP2_FLAG_NONE, limits.data(), limits.size()) != 0 ||
      nghttp2_session_set_local_window_size(session, NGHTTP2_FLAG_NONE, 0,
                                            connection_window_bytes) != 0;
  keep_alive();
  want_flush();
}

bool GrpcSession::is_in_large_frame() const { return frame_unread_ >= min_direct_bytes; }

// The middle of a large DATA frame goes from the socket straight to its place in the message.
BufferRef GrpcSession::direct_target() {
  const GrpcCall* call = is_in_large_frame() ? find(frame_stream_) : nullptr;
  if (call == nullptr || is_broken_ || is_finished_) return {};
  const BufferRef unfilled = call->unfilled();
  return unfilled.slice(0, std::min({unfilled.size(), frame_unread_, slice_bytes()}));
}

std::span<std::byte> GrpcSession::read_buffer() {
  if (const BufferRef target = direct_target(); target.size() > 0) {
    return {target.data(), target.size()};
  }
  thread_local std::vector<std::byte> shared(bulk_slice_bytes(false));
  return std::span(shared).first(slice_bytes());
}

void GrpcSession::receive(std::size_t count) {
  if (is_broken_ || is_finished_) return;
  {
    const BufferRef in_use = direct_target();  // even if its stream closes meanwhile
    const std::span<std::byte> buffer = read_buffer();
    invariant(count <= buffer.size());
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(buffer.data());
    const Instant now = Engine::now();
    keepalive_.on_heard(now);
    has_heard_ = true;
    http2_guard_.on_bytes(buffer.first(count), now);
    if (http2_guard_.verdict() == Http2Guard::Verdict::close ||
        nghttp2_session_mem_recv(session_.get(), bytes, count) < 0) {
      is_broken_ = true;
    }
  }
  if (http2_guard_.verdict() == Http2Guard::Verdict::retire && !is_draining_) {
    go_away(NGHTTP2_ENHANCE_YOUR_CALM);
  }
  want_flush();
  if (!is_broken_) advance_calls();
}

// Accepts no call after those that it has already seen.
void GrpcSession::go_away(std::uint32_t error_code, std::string_view reason) {
  is_draining_ = true;
  const StreamId last = nghttp2_session_get_last_proc_stream_id(session_.get());
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(reason.data());
  is_broken_ |= nghttp2_submit_goaway(session_.get(), NGHTTP2_FLAG_NONE, last, error_code, bytes,
                                      reason.size()) != 0;
}

// A gRPC client that reads this reason pings half as often on its next connection.
void GrpcSession::on_client_ping() {
  if (keepalive_.on_client_ping(Engine::now(), !calls_.empty()) || is_closing_) return;
  go_away(NGHTTP2_ENHANCE_YOUR_CALM, "too_many_pings");
  is_closing_ = true;
}

void GrpcSession::keep_alive() {
  keepalive_timer_.set(engine_.core().timers(), keepalive_.next_due(), [this] {
    switch (keepalive_.next(Engine::now(), !calls_.empty())) {
      case Keepalive::Action::none:
        break;
      case Keepalive::Action::ping:
        is_broken_ |= nghttp2_submit_ping(session_.get(), NGHTTP2_FLAG_NONE, nullptr) != 0;
        break;
      case Keepalive::Action::give_notice:
        is_broken_ |= nghttp2_submit_shutdown_notice(session_.get()) != 0;
        break;
      case Keepalive::Action::retire:
        go_away(NGHTTP2_NO_ERROR);
        break;
      case Keepalive::Action::close:
        is_closing_ = true;
        break;
    }
    want_flush();
    keep_alive();
  });
}

bool GrpcSession::advance_calls() {
  bool has_progressed = false;
  for (const StreamId id : awake_) {
    if (GrpcCall* call = find(id)) has_progressed |= call->advance();
  }
  awake_.clear();
  return has_progressed;
}

void GrpcSession::watch_for_stalls() {
  const Instant due = Engine::now() + StallDetector::check_period(ClientWait::read);
  stall_timer_.set(engine_.core().timers(), due, [this] {
    if (do_unread_calls_block_others()) quota_->report_blocking_others();
    const Instant now = Engine::now();
    bool is_waiting = false;
    for (auto& [id, call] : calls_) is_waiting |= call.check_for_stall(now, ClientWait::read);
    if (is_waiting) watch_for_stalls();
  });
}

// A proxy's connection carries many clients' calls. If the connection is alive and writable, but
// some calls' unread responses keep it over its quota, those calls delay the others on it.
bool GrpcSession::do_unread_calls_block_others() {
  return std::exchange(has_heard_, false) && quota_->is_exceeded() && !is_paused_ &&
         nghttp2_session_get_remote_window_size(session_.get()) > 0 &&
         std::ranges::any_of(calls_, [](auto& entry) { return entry.second.awaits_response(); });
}

void GrpcSession::on_close(StreamId id) {
  const auto closed = calls_.extract(id);
  if (closed && closed.mapped().is_served_by_python()) transport_.on_close(id);
}

void GrpcSession::on_consumed(StreamId id, std::size_t bytes) {
  if (nghttp2_session_consume_stream(session_.get(), id, bytes) != 0) is_broken_ = true;
  want_flush();
}

// The copy that uses up the round is still made, so that each turn makes progress.
bool GrpcSession::may_copy(StreamId id, std::size_t bytes) {
  if (bytes <= bulk_read_bytes) return true;
  const bool has_turn = behind_.empty();
  if (has_turn && transport_.count_bulk(bytes)) return true;
  if (std::ranges::count(behind_, id) == 0) behind_.push_back(id);
  return has_turn;
}

bool GrpcSession::forwards(std::string_view name) {
  if (const auto known = is_forwarded_.find(name); known != is_forwarded_.end())
    return known->second;
  if (is_forwarded_.size() == max_remembered_names) is_forwarded_.clear();
  return is_forwarded_.emplace(name, transport_.forwards(name)).first->second;
}

void GrpcSession::on_output(GrpcCall& call) {
  if (call.begin_reply()) {
    begin_reply(call);
  } else if (nghttp2_session_resume_data(session_.get(), call.id()) == NGHTTP2_ERR_NOMEM) {
    is_broken_ = true;  // its other error only says that the stream was not waiting
  }
  want_flush();
}

void GrpcSession::begin_reply(GrpcCall& call) {
  std::array<nghttp2_nv, 5> headers{fixed_header(":status", call.http_status()),
                                    fixed_header("content-type", "application/grpc"),
                                    fixed_header("grpc-accept-encoding", "identity,gzip,deflate")};
  const Headers echoed = call.reply_headers();
  const auto submit = [&](std::size_t count, const nghttp2_data_provider* body) {
    std::span<const nghttp2_nv> fields(headers.data(), count);
    std::vector<nghttp2_nv> longer;
    if (!echoed.empty()) {
      longer.assign(fields.begin(), fields.end());
      for (const auto& [name, value] : echoed) longer.push_back(header(name, value));
      fields = longer;
    }
    is_broken_ |=
        nghttp2_submit_response(session_.get(), call.id(), fields.data(), fields.size(), body) != 0;
  };
  if (const std::optional<Status>& status = call.status(); status && call.unsent().empty()) {
    const StatusFields fields(*status);
    headers[3] = fields.code();
    headers[4] = fields.message();
    submit(status->ok() ? 4 : 5, nullptr);
  } else {
    const nghttp2_data_provider body{{.ptr = &call}, Callbacks::measure_data};
    headers[3] = header("grpc-encoding", call.reply_encoding());
    submit(call.reply_encoding().empty() ? 2 : 4, &body);
  }
}

void GrpcSession::resume_writing() {
  is_paused_ = false;
  keepalive_.on_heard(Engine::now());
  want_flush();
}

void GrpcSession::resume_bulk() {
  is_yielding_ = false;
  for (const StreamId id : std::exchange(behind_, {})) wake(id);
  want_flush();
}

void GrpcSession::drain() {
  go_away(NGHTTP2_NO_ERROR);
  for (auto& [id, call] : calls_) call.drain();
  keepalive_.ping_soon(Engine::now());  // a client that has gone silent must not hold shutdown
  keep_alive();
  want_flush();
}

void GrpcSession::flush() {
  if (is_finished_) return;
  send();
  if (!stall_timer_.is_set() && !calls_.empty()) watch_for_stalls();
  nghttp2_session* session = session_.get();
  if (is_closing_) {
    is_finished_ = true;
    transport_.abort();
  } else if (is_broken_ ||
             (!nghttp2_session_want_read(session) && !nghttp2_session_want_write(session))) {
    is_finished_ = true;
    transport_.finish();
  } else if (advance_calls()) {
    engine_.run_pass();
  }
  if (std::exchange(has_freed_tensors_, false)) engine_.run_pass();  // which tells their workers
}

void GrpcSession::send() {
  out_.clear();  // even if another session's `send` threw
  nghttp2_session* session = session_.get();
  while (!is_paused_ && !is_broken_ && (!is_yielding_ || is_closing_)) {
    const std::uint8_t* bytes = nullptr;
    const ssize_t size = nghttp2_session_mem_send(session, &bytes);
    if (size < 0) is_broken_ = true;
    if (size > 0) out_ += view(bytes, static_cast<std::size_t>(size));
    if (const std::size_t collected = out_.size(); collected >= slice_bytes()) {
      write_out();
      is_yielding_ = !transport_.count_bulk(collected);
    } else if (size == 0) {
      break;
    }
  }
  write_out();
}

}  // namespace pyruntime
