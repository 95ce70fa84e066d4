// One gRPC call on the native transport, from its headers to its status. It knows no HTTP/2 frames.
//
// ModelInfer and ModelStreamInfer are decoded, submitted and answered here. The other methods are
// the host's. Messages are taken one at a time, and bytes behind one that waits are not
// acknowledged, so HTTP/2's flow control stops a client that sends faster than it is served.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/timer.h"
#include "codec/grpc_framing.h"
#include "frontend/grpc/infer_stream.h"
#include "frontend/grpc/metadata.h"
#include "frontend/grpc/transport.h"
#include "frontend/infer_context.h"

namespace pyruntime {

class GrpcCall final : Caller, InferStream::Transport {
 public:
  class Connection {
   public:
    // The call has bytes to send, or is over.
    virtual void on_output(GrpcCall& call) = 0;
    // The client may send this many more bytes.
    virtual void on_consumed(StreamId call, std::size_t bytes) = 0;
    virtual bool forwards(std::string_view name) = 0;
    virtual const std::shared_ptr<ConnectionQuota>& quota() const = 0;

   protected:
    ~Connection() = default;
  };

  GrpcCall(StreamId id, Engine& engine, GrpcTransport& host, Connection& connection,
           const GrpcSettings& settings);
  GrpcCall(const GrpcCall&) = delete;
  GrpcCall& operator=(const GrpcCall&) = delete;
  ~GrpcCall();  // cancels what it has submitted

  StreamId id() const { return id_; }
  bool is_hosted() const { return method_ == Method::hosted; }
  bool is_unary() const { return method_ == Method::infer; }

  // From the client. Follow them with `advance`.
  void on_header(std::string_view name, std::string_view value);
  void on_headers_end();
  void on_data(std::string_view bytes);
  void on_half_close() { is_half_closed_ = true; }
  // See `MessageReader::unfilled`.
  BufferRef unfilled() const { return reader_.unfilled(); }

  // Takes and gives what messages it can, and says whether there were any.
  bool advance();
  // Every second. Ends the call if its client has stalled, and is in others' way. Says
  // whether it holds room that only its client can free.
  bool check_progress();
  // Whether it has asked a model, and has nothing for its client to read.
  bool awaits_answer() const {
    return unsent().empty() && (call_ != 0 || (stream_ && !stream_->is_idle()));
  }
  // A stream serves the requests that have arrived, and then ends.
  void drain();

  // From the host. They do nothing once the call has ended.
  void read();
  void write(std::string_view message);
  void end(const Status& status);
  void on_inflated(std::string_view message);
  void on_deflated(std::string_view message);

  // To the client: these bytes, and then the status, once there is one.
  std::string_view unsent() const { return std::string_view(out_).substr(sent_); }
  void on_sent(std::size_t bytes);
  const std::optional<Status>& status() const { return status_; }
  std::string_view http_status() const { return http_status_; }
  // Of the messages that are sent compressed. Empty if none is.
  std::string_view reply_encoding() const { return reply_encoding_; }
  Headers reply_headers() const {
    return infer_context_ ? infer_context_->reply_headers() : Headers{};
  }
  // True the first time, when the response's headers are due.
  bool begin_reply() { return !std::exchange(has_begun_reply_, true); }

 private:
  enum class Method : std::uint8_t { unknown, infer, stream_infer, hosted };

  template <typename Step>
  void attempt(Step step);

  void read_header(std::string_view name, std::string_view value);
  void check_keys(const GrpcGuard& guard) const;
  std::string_view fill_reader(std::string_view bytes);
  void refill_reader();
  bool wants_message() const;
  bool take_message();
  void on_input_end();
  void deliver(BufferRef message);
  void infer(BufferRef message);

  // call_room.cpp
  void find_room();
  void weigh_backlog();
  void weigh_output(std::size_t bytes);

  void on_response(std::uint64_t tag, Response response) override;
  void on_responses() override { advance(); }
  bool has_room() const;
  template <typename Encode>
  bool put_message(Encode encode, bool is_compressed = false);

  StreamId id_;
  Engine& engine_;
  GrpcTransport& host_;
  Connection& connection_;
  const GrpcSettings& settings_;

  Method method_ = Method::unknown;
  std::string path_;
  bool has_grpc_content_ = false;
  std::string request_encoding_;
  std::string_view reply_encoding_;
  CallMetadata metadata_;
  GrpcGuard::Secrets secrets_;
  Instant deadline_ = never;
  Timer deadline_timer_;  // but for ModelInfer, whose deadline the engine keeps

  // A shorter message takes about what its call does, and is admitted once it has been decoded.
  static constexpr std::size_t head_bytes = request_overhead_bytes;

  MessageReader reader_{head_bytes};
  Reservation arriving_;           // for the reader's message
  Reservation taken_;              // for the one before, until its model has it
  std::optional<Status> refusal_;  // of the reader's message, which it skips
  Reservation backlog_reservation_;
  std::string backlog_;  // what came after the whole message that the reader holds
  std::size_t backlog_read_ = 0;
  bool is_half_closed_ = false;
  bool is_cut_short_ = false;  // by `drain`
  bool is_input_over_ = false;
  bool is_host_reading_ = false;
  bool is_inflating_ = false;

  CallId call_ = 0;  // zero unless the engine owes ModelInfer its response
  std::unique_ptr<InferContext>
      infer_context_;  // apart, or a call is too large for malloc's quick path
  std::unique_ptr<InferStream> stream_;

  std::string out_;  // messages, with their prefixes
  std::size_t sent_ = 0;
  UnreadAnswer unread_;
  std::size_t progress_ = least_progress_bytes;  // either way, since the last check
  int stalled_seconds_ = 0;
  bool is_deflating_ = false;
  bool has_begun_reply_ = false;
  std::string_view http_status_ = "200";
  std::optional<Status> status_;
};

}  // namespace pyruntime
