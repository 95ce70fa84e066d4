// One gRPC connection, on libnghttp2: bytes in, bytes out, and no socket.
//
// ModelInfer is decoded, submitted and answered here. The other methods go to the Host.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/engine.h"
#include "wire/exchange.h"
#include "wire/grpc_framing.h"

struct nghttp2_session;

namespace pyruntime {

// Whatever a session has to say is written when the engine's turn ends, so follow each call with
// `Engine::turn`.
class GrpcSession final : Caller, Flushable {
 public:
  using StreamId = std::int32_t;

  // None of these may throw, or destroy the session.
  class Host {
   public:
    // Whether `path` names a unary method that `on_call` takes.
    virtual bool serves(std::string_view path) = 0;
    // To be met with `answer` or `fail`, now or later.
    virtual void on_call(StreamId stream, std::string_view path, std::string_view message) = 0;
    virtual void write(std::string_view bytes) = 0;
    // Nothing more will be written or read.
    virtual void finish() = 0;

   protected:
    ~Host() = default;
  };

  GrpcSession(Engine& engine, Host& host);
  GrpcSession(const GrpcSession&) = delete;
  GrpcSession& operator=(const GrpcSession&) = delete;
  ~GrpcSession();  // cancels the calls that are open

  // Where the socket's next bytes go. Call `receive` before any other session of this thread does.
  std::span<std::byte> read_buffer();
  void receive(std::size_t count);

  // These do nothing if the client has left the call.
  void answer(StreamId id, std::string_view message);
  void fail(StreamId id, const Status& status);

  // While the socket is full, replies wait in their streams, whose number is bounded.
  void pause_writing() { is_paused_ = true; }
  void resume_writing();

  // Takes no new call, and finishes once the open ones are answered.
  void drain();

 private:
  struct Callbacks;

  struct Stream {
    enum class Phase : std::uint8_t { reading, running, answered };

    StreamId id = 0;
    Phase phase = Phase::reading;
    std::string path;
    bool has_grpc_content = false;
    Instant deadline = never;
    MessageReader reader;

    CallId call = 0;  // zero unless the engine owes a response
    std::optional<Exchange> exchange;

    std::string reply;  // with its prefix
    std::size_t sent = 0;
  };

  Stream* find(StreamId id);
  Lease direct_target();
  template <typename Step>
  void attempt(Stream& stream, Step step);

  void on_header(Stream& stream, std::string_view name, std::string_view value);
  void on_headers_end(Stream& stream);
  void on_data(Stream& stream, std::string_view bytes);
  void on_close(StreamId id);
  void dispatch(Stream& stream);
  void on_response(std::uint64_t tag, Response response) override;

  void send_reply(Stream& stream);
  void send_failure(Stream& stream, const Status& status, std::string_view http_status = "200");
  void want_flush();
  void flush() override;
  void write_out();

  Engine& engine_;
  Host& host_;
  std::unordered_map<StreamId, Stream> streams_;
  std::unique_ptr<nghttp2_session, void (*)(nghttp2_session*)> session_;
  std::vector<StreamId> arrived_;  // whole requests, which wait until libnghttp2 has returned
  StreamId frame_stream_ = 0;
  std::size_t frame_unread_ = 0;  // of the DATA frame that is arriving
  std::string out_;
  bool is_flush_due_ = false;
  bool is_paused_ = false;
  bool is_draining_ = false;
  bool is_broken_ = false;
  bool is_finished_ = false;
};

}  // namespace pyruntime
