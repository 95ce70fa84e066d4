#include "wire/grpc_session.h"

#include <nghttp2/nghttp2.h>

#include <algorithm>
#include <array>
#include <new>

#include "core/text.h"
#include "wire/proto_codec.h"

namespace pyruntime {
namespace {

constexpr std::string_view infer_path = "/inference.GRPCInferenceService/ModelInfer";

constexpr std::uint32_t max_streams = 1024;
constexpr std::int32_t window_bytes = 1 << 30;  // no client waits for a WINDOW_UPDATE
constexpr std::uint32_t max_frame_bytes = (1 << 24) - 1;
constexpr std::size_t frame_header_bytes = 9;
constexpr std::size_t piece_bytes = 256 << 10;      // read or written at once, and still in cache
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

  static Stream* reading(void* user, StreamId id) {
    Stream* stream = self(user).find(id);
    return stream != nullptr && stream->phase == Stream::Phase::reading ? stream : nullptr;
  }

  static int begin_frame(nghttp2_session*, const nghttp2_frame_hd* frame, void* user) noexcept {
    const bool is_bare = frame->type == NGHTTP2_DATA && (frame->flags & NGHTTP2_FLAG_PADDED) == 0;
    self(user).frame_stream_ = frame->stream_id;
    self(user).frame_unread_ = is_bare ? frame->length : 0;
    return 0;
  }

  static int begin_headers(nghttp2_session*, const nghttp2_frame* frame, void* user) noexcept {
    if (opens_stream(*frame) && !self(user).is_draining_) {
      self(user).streams_[frame->hd.stream_id].id = frame->hd.stream_id;
    }
    return 0;
  }

  static int header_field(nghttp2_session*, const nghttp2_frame* frame, const std::uint8_t* name,
                          std::size_t name_size, const std::uint8_t* value, std::size_t value_size,
                          std::uint8_t, void* user) noexcept {
    if (Stream* stream = reading(user, frame->hd.stream_id)) {
      self(user).on_header(*stream, view(name, name_size), view(value, value_size));
    }
    return 0;
  }

  static int data_chunk(nghttp2_session*, std::uint8_t, StreamId id, const std::uint8_t* bytes,
                        std::size_t size, void* user) noexcept {
    self(user).frame_unread_ -= std::min(size, self(user).frame_unread_);
    if (Stream* stream = reading(user, id)) self(user).on_data(*stream, view(bytes, size));
    return 0;
  }

  static int frame_received(nghttp2_session*, const nghttp2_frame* frame, void* user) noexcept {
    if (Stream* stream = reading(user, frame->hd.stream_id)) {
      if (opens_stream(*frame)) self(user).on_headers_end(*stream);
      if (ends_stream(*frame)) self(user).arrived_.push_back(stream->id);
    }
    return 0;
  }

  // A client that was answered early is told to stop sending.
  static int frame_sent(nghttp2_session* session, const nghttp2_frame* frame, void*) noexcept {
    const StreamId id = frame->hd.stream_id;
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
                              std::size_t room, std::uint32_t* flags, nghttp2_data_source* source,
                              void*) noexcept {
    const Stream& stream = *static_cast<Stream*>(source->ptr);
    const std::size_t unsent = stream.reply.size() - stream.sent;
    *flags |= NGHTTP2_DATA_FLAG_NO_COPY;
    if (unsent > room) return static_cast<ssize_t>(room);
    *flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
    const nghttp2_nv trailer = header("grpc-status", "0");
    if (nghttp2_submit_trailer(session, id, &trailer, 1) != 0) return NGHTTP2_ERR_CALLBACK_FAILURE;
    return static_cast<ssize_t>(unsent);
  }

  static int send_data(nghttp2_session*, nghttp2_frame*, const std::uint8_t* frame_header,
                       std::size_t size, nghttp2_data_source* source, void* user) noexcept {
    Stream& stream = *static_cast<Stream*>(source->ptr);
    std::string& out = self(user).out_;
    out.append(view(frame_header, frame_header_bytes)).append(stream.reply, stream.sent, size);
    stream.sent += size;
    return out.size() < piece_bytes ? 0 : NGHTTP2_ERR_PAUSE;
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
      if (nghttp2_session_server_new2(&session, callbacks, &user, option) != 0) session = nullptr;
    }
    nghttp2_option_del(option);
    nghttp2_session_callbacks_del(callbacks);
    if (session == nullptr) throw std::bad_alloc();
    return session;
  }
};

GrpcSession::GrpcSession(Engine& engine, Host& host)
    : engine_(engine), host_(host), session_(Callbacks::open(*this), nghttp2_session_del) {
  const std::array<nghttp2_settings_entry, 3> settings{{
      {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, max_streams},
      {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, window_bytes},
      {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, max_frame_bytes},
  }};
  nghttp2_session* session = session_.get();
  is_broken_ =
      nghttp2_submit_settings(session, NGHTTP2_FLAG_NONE, settings.data(), settings.size()) != 0 ||
      nghttp2_session_set_local_window_size(session, NGHTTP2_FLAG_NONE, 0, window_bytes) != 0;
  want_flush();
}

GrpcSession::~GrpcSession() {
  for (const auto& [id, stream] : streams_) {
    if (stream.call != 0) engine_.cancel(stream.call);
  }
  if (is_flush_due_) engine_.withdraw(*this);
}

GrpcSession::Stream* GrpcSession::find(StreamId id) {
  const auto found = streams_.find(id);
  return found == streams_.end() ? nullptr : &found->second;
}

// The middle of a large DATA frame goes from the socket straight to its place in the message.
Lease GrpcSession::direct_target() {
  const Stream* stream = frame_unread_ < min_direct_bytes ? nullptr : find(frame_stream_);
  if (stream == nullptr || is_broken_ || is_finished_) return {};
  const Lease unfilled = stream->reader.unfilled();
  return unfilled.slice(0, std::min(unfilled.size(), frame_unread_));
}

std::span<std::byte> GrpcSession::read_buffer() {
  if (const Lease target = direct_target(); target.size() > 0) {
    return {target.data(), target.size()};
  }
  thread_local std::vector<std::byte> shared(piece_bytes);
  return shared;
}

void GrpcSession::receive(std::size_t count) {
  if (is_broken_ || is_finished_) return;
  {
    const Lease in_use = direct_target();  // even if its stream closes meanwhile
    const std::span<std::byte> buffer = read_buffer();
    invariant(count <= buffer.size());
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(buffer.data());
    if (nghttp2_session_mem_recv(session_.get(), bytes, count) < 0) is_broken_ = true;
  }
  want_flush();
  for (const StreamId id : arrived_) {
    if (Stream* stream = Callbacks::reading(this, id)) dispatch(*stream);
  }
  arrived_.clear();
}

// Runs one step of a call, and ends the call if the step throws.
template <typename Step>
void GrpcSession::attempt(Stream& stream, Step step) {
  try {
    step();
  } catch (const Error& error) {
    send_failure(stream, error.status());
  } catch (const std::bad_alloc&) {
    send_failure(stream, {Code::unavailable, "the server has no memory for this request"});
  }
}

void GrpcSession::on_header(Stream& stream, std::string_view name, std::string_view value) {
  if (name == ":path") {
    stream.path = value;
  } else if (name == "content-type") {
    stream.has_grpc_content = value.starts_with("application/grpc");
  } else if (name == "grpc-timeout") {
    if (const std::optional<Duration> timeout = parse_grpc_timeout(value)) {
      stream.deadline = after(Engine::now(), *timeout);
    } else {
      send_failure(stream, {Code::invalid_argument,
                            text("grpc-timeout is '", value, "'; expected the like of '250m'")});
    }
  }
}

void GrpcSession::on_headers_end(Stream& stream) {
  if (!stream.has_grpc_content) {
    send_failure(stream, {Code::invalid_argument, "expected content-type application/grpc"}, "415");
  } else if (stream.path != infer_path && !host_.serves(stream.path)) {
    send_failure(stream, {Code::unsupported, text("method ", stream.path, " is not supported")});
  }
}

void GrpcSession::on_data(Stream& stream, std::string_view bytes) {
  attempt(stream, [&] {
    if (!stream.reader.read(bytes, engine_.pool()).empty()) {
      throw Error(Code::invalid_argument, text(stream.path, " takes one message, and got more"));
    }
  });
}

void GrpcSession::on_close(StreamId id) {
  const auto closed = streams_.extract(id);
  if (closed && closed.mapped().call != 0) engine_.cancel(closed.mapped().call);
}

void GrpcSession::dispatch(Stream& stream) {
  stream.phase = Stream::Phase::running;
  attempt(stream, [&] {
    Lease message = stream.reader.take();
    if (stream.path != infer_path) {
      host_.on_call(stream.id, stream.path, message.view());
      return;
    }
    Exchange& exchange =
        stream.exchange.emplace(engine_, decode_infer_proto(std::move(message), engine_.pool()));
    stream.call = exchange.submit(*this, static_cast<std::uint64_t>(stream.id), stream.deadline);
  });
}

void GrpcSession::on_response(std::uint64_t tag, Response response) {
  Stream& stream = streams_.at(static_cast<StreamId>(tag));
  stream.call = 0;
  stream.exchange->prepare(response);
  if (!response.status.ok()) {
    send_failure(stream, response.status);
    return;
  }
  attempt(stream, [&] {
    stream.reply.resize(grpc_prefix_bytes);
    encode_infer_proto(stream.exchange->header(), stream.exchange->format(), response,
                       stream.reply);
    send_reply(stream);
  });
}

void GrpcSession::answer(StreamId id, std::string_view message) {
  Stream* stream = find(id);
  if (stream == nullptr) return;
  attempt(*stream, [&] {
    stream->reply.assign(grpc_prefix_bytes, '\0').append(message);
    send_reply(*stream);
  });
}

void GrpcSession::fail(StreamId id, const Status& status) {
  if (Stream* stream = find(id)) send_failure(*stream, status);
}

void GrpcSession::send_reply(Stream& stream) {
  write_grpc_prefix(stream.reply);
  stream.phase = Stream::Phase::answered;
  const std::array headers{header(":status", "200"), header("content-type", "application/grpc")};
  const nghttp2_data_provider body{{.ptr = &stream}, Callbacks::measure_data};
  if (nghttp2_submit_response(session_.get(), stream.id, headers.data(), headers.size(), &body)) {
    is_broken_ = true;
  }
  want_flush();
}

void GrpcSession::send_failure(Stream& stream, const Status& status, std::string_view http_status) {
  stream.phase = Stream::Phase::answered;
  stream.reader = {};
  const std::string code = std::to_string(grpc_code(status.code));
  const std::string message = percent_encode(shorten_status(status.message));
  const std::array headers{
      header(":status", http_status),
      header("content-type", "application/grpc"),
      header("grpc-accept-encoding", "identity"),
      header("grpc-status", code),
      header("grpc-message", message),
  };
  if (nghttp2_submit_response(session_.get(), stream.id, headers.data(), headers.size(), nullptr)) {
    is_broken_ = true;
  }
  want_flush();
}

void GrpcSession::resume_writing() {
  is_paused_ = false;
  want_flush();
}

void GrpcSession::drain() {
  is_draining_ = true;
  const StreamId last = nghttp2_session_get_last_proc_stream_id(session_.get());
  if (nghttp2_submit_goaway(session_.get(), NGHTTP2_FLAG_NONE, last, NGHTTP2_NO_ERROR, nullptr,
                            0)) {
    is_broken_ = true;
  }
  want_flush();
}

void GrpcSession::want_flush() {
  if (!std::exchange(is_flush_due_, true)) engine_.flush_later(*this);
}

void GrpcSession::flush() {
  is_flush_due_ = false;
  if (is_finished_) return;
  nghttp2_session* session = session_.get();
  while (!is_paused_ && !is_broken_) {
    const std::uint8_t* bytes = nullptr;
    const ssize_t size = nghttp2_session_mem_send(session, &bytes);
    if (size < 0) is_broken_ = true;
    if (size > 0) out_ += view(bytes, static_cast<std::size_t>(size));
    if (out_.size() >= piece_bytes) {
      write_out();
    } else if (size == 0) {
      break;
    }
  }
  write_out();
  if (out_.capacity() > piece_bytes) out_.shrink_to_fit();  // an idle connection holds little
  if (is_broken_ || (!nghttp2_session_want_read(session) && !nghttp2_session_want_write(session))) {
    is_finished_ = true;
    host_.finish();
  }
}

void GrpcSession::write_out() {
  if (!out_.empty()) host_.write(out_);
  out_.clear();
}

}  // namespace pyruntime
