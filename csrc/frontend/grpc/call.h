// One gRPC call, from its headers to its status. Both transports run their calls through this:
// GrpcSession (libnghttp2) and GrpcioSession feed it the client's headers and bytes, and send on
// what it puts in `unsent`. It knows nothing of HTTP/2 frames or sockets.
//
// ModelInfer and ModelStreamInfer are admitted, decoded, submitted and answered here. Messages of
// other methods go to Python. Messages are taken one at a time, and bytes behind one that waits are
// not acknowledged, so flow control stops a client that sends faster than it is served.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "base/timer.h"
#include "codec/grpc_framing.h"
#include "frontend/admission.h"
#include "frontend/grpc/backlog.h"
#include "frontend/grpc/infer_stream.h"
#include "frontend/grpc/keepalive.h"
#include "frontend/grpc/metadata.h"
#include "frontend/infer_context.h"
#include "frontend/stall_detector.h"

namespace pyruntime {

using StreamId = std::int32_t;

// Python's side of a session: the socket or the grpcio call, zlib, and every method other than
// inference. pyruntime/frontends/grpc/transport.py implements it. No method may throw or destroy
// the session, and only `write` may call back into it.
class GrpcTransport {
 public:
  // Offers a call that is not inference. If Python serves the method, it returns true, and later
  // uses the call's `read`, `write` and `end`. `model` is its Seldon-Model metadata, or empty.
  virtual bool on_open(StreamId call, std::string_view path, std::string_view model) = 0;
  // The result of one `read`: a message, or nothing once the client has sent its last.
  virtual void on_message(StreamId call, std::optional<std::string_view> message) = 0;
  // A call that Python accepted is gone, whether or not it had ended.
  virtual void on_close(StreamId call) = 0;

  // Python later calls the call's `on_inflated` or `on_deflated`, or else its `end`.
  virtual void inflate(StreamId call, std::string_view encoding, BufferRef message) = 0;
  virtual void deflate(StreamId call, std::string_view encoding, std::vector<BufferRef> pieces) = 0;

  // Whether metadata of this name becomes a request parameter.
  virtual bool forwards(std::string_view name) = 0;

  // Sends bytes to the client.
  virtual void write(std::string_view bytes) = 0;
  // After a slice of bulk work (frontend/read_fairness.h). If false, `resume_bulk` is called later.
  virtual bool count_bulk(std::size_t bytes) = 0;
  // Nothing more will be written or read.
  virtual void finish() = 0;
  // Like `finish`, but without waiting for the client to read what has been written.
  virtual void abort() = 0;

 protected:
  ~GrpcTransport() = default;
};

// Checks the keys of restricted APIs (--grpc-restricted-protocol). The keys stay in Python.
struct GrpcGuard {
  using Secrets = std::map<std::string, std::string>;

  // Metadata of these names goes to `refusal`, and nowhere else.
  std::set<std::string, std::less<>> secret_names;
  bool restricts_inference = false;  // if not, `refusal` is asked only about the other methods
  // Why a call is refused, or an empty string if it is allowed. It does not throw.
  std::function<std::string(std::string_view path, const Secrets& given)> refusal;
};

struct GrpcSettings {
  bool forwards_metadata = false;          // if not, `GrpcTransport::forwards` is never called
  bool compresses = false;                 // inference responses, for a client that accepts that
  const SharedRegions* regions = nullptr;  // null unless the endpoint allows shared memory
  const GrpcGuard* guard = nullptr;        // null unless it restricts an API
  KeepaliveOptions keepalive{};
  bool is_encrypted = false;
  bool sends_pieces = false;  // if not, each message in `unsent` lies together
};

class GrpcCall final : Caller, InferStream::Transport {
 public:
  // The session that the call belongs to.
  class Connection {
   public:
    // The call has bytes to send, or is over.
    virtual void on_output(GrpcCall& call) = 0;
    // The client may send this many more bytes.
    virtual void on_consumed(StreamId call, std::size_t bytes) = 0;
    // The call is ready for a message, and has no whole one.
    virtual void on_input_wanted() {}
    // Whether the call may copy this many bytes now. If not, it is advanced later.
    virtual bool may_copy(StreamId /*call*/, std::size_t /*bytes*/) { return true; }
    virtual bool forwards(std::string_view name) = 0;
    virtual const std::shared_ptr<ConnectionQuota>& quota() const = 0;

   protected:
    ~Connection() = default;
  };

  // A message longer than `head_bytes` must be admitted before the rest of it is read.
  GrpcCall(StreamId id, Engine& engine, GrpcTransport& transport, Connection& connection,
           const GrpcSettings& settings, std::size_t head_bytes = max_unreserved_grpc_bytes)
      : id_(id),
        engine_(engine),
        transport_(transport),
        connection_(connection),
        settings_(settings),
        reader_(head_bytes),
        out_(settings.sends_pieces) {}
  GrpcCall(const GrpcCall&) = delete;
  GrpcCall& operator=(const GrpcCall&) = delete;
  ~GrpcCall();  // cancels what it has submitted

  StreamId id() const { return id_; }
  bool is_served_by_python() const { return method_ == Method::python; }
  bool is_unary() const { return method_ == Method::infer; }

  // From the client. Follow them with `advance`.
  void on_header(std::string_view name, std::string_view value);
  void on_headers_end();
  void on_data(std::string_view bytes);
  void on_half_close() { is_half_closed_ = true; }
  // See `MessageReader::unfilled`.
  BufferRef unfilled() const { return reader_.unfilled(); }

  // Reads and writes as many messages as it can, and returns whether there were any.
  bool advance();
  // Ends the call if its client has stalled (frontend/stall_detector.h). `reading` says how well
  // the transport can see a reader's progress. Returns whether the call should be checked again.
  bool check_for_stall(Instant now, ClientWait reading);
  // Whether it waits for a model, and has nothing for its client to read.
  bool awaits_response() const {
    return unsent().empty() && (call_ != 0 || (stream_ && !stream_->is_idle()));
  }
  // For shutdown. A stream serves the requests that have arrived, and then ends.
  void drain() {
    is_draining_ = !is_half_closed_;
    advance();
  }

  // From Python. They do nothing once the call has ended.
  void read() {
    is_python_reading_ = true;
    advance();
  }
  void write(std::string_view message);
  void end(const Status& status);
  void on_inflated(BufferRef message);
  void on_deflated(BufferRef message);

  // To the client: these bytes, and then the status, once there is one.
  const SplicedBytes& unsent() const { return out_; }
  // Takes bytes from its `front`. Returns whether that freed a tensor, which calls for a pass.
  bool on_sent(std::size_t bytes);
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
  enum class Method : std::uint8_t { unknown, infer, stream_infer, python };

  template <typename Step>
  void attempt(Step step);

  void read_header(std::string_view name, std::string_view value);
  void check_keys(const GrpcGuard& guard) const;
  std::string_view read_message(std::string_view bytes);
  std::string_view fill_reader(std::string_view bytes);
  void refill_reader();
  bool is_behind() const;
  bool catch_up();
  bool wants_message() const;
  bool take_message();
  void on_no_message();
  void deliver(BufferRef message);
  void infer(BufferRef message);

  void admit_message();
  void count_backlog();
  void count_output(std::size_t bytes);

  void on_response(std::uint64_t tag, Response response) override;
  void on_responses() override { advance(); }
  bool can_write() const;
  template <typename Encode>
  bool put_message(Encode encode, bool is_compressed = false);

  StreamId id_;
  Engine& engine_;
  GrpcTransport& transport_;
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
  Timer deadline_timer_;  // not for ModelInfer, whose deadline the engine keeps

  MessageReader reader_;
  Reservation arriving_;                     // for the reader's message
  Reservation taken_;                        // for the previous message, until it is submitted
  std::unique_ptr<RefusedRequest> refused_;  // while the reader's message is being discarded
  Reservation backlog_reservation_;
  Backlog backlog_;  // what came after the whole message that the reader holds
  bool is_half_closed_ = false;
  bool is_draining_ = false;  // `drain` came before the client's last message
  bool is_input_over_ = false;
  bool is_python_reading_ = false;
  bool is_inflating_ = false;

  CallId call_ = 0;  // zero unless the engine owes ModelInfer its response
  // Allocated apart, or a GrpcCall would be too large for malloc's fast path.
  std::unique_ptr<InferContext> infer_context_;
  std::unique_ptr<InferStream> stream_;

  SplicedBytes out_;  // messages, with their prefixes
  UnreadResponse unread_;
  std::size_t bytes_in_ = 0;
  std::size_t bytes_out_ = 0;
  StallDetector stall_detector_;
  bool is_deflating_ = false;
  bool has_begun_reply_ = false;
  std::string_view http_status_ = "200";
  std::optional<Status> status_;
};

}  // namespace pyruntime
