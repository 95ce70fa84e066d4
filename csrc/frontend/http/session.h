// One HTTP/1.1 connection, whose requests are answered one at a time and in order. It owns no
// socket: pyruntime/frontends/http/connection.py gives it the bytes that it reads, and writes the
// bytes that it gets through HttpTransport.
//
// V2 inference is served here, and Python gets every other request once it is whole. A request that
// is too large, lacks a key or does not fit in memory is refused before its body is stored. Large
// bodies are read and written in slices, between which the loop serves other connections.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/timer.h"
#include "frontend/http/arriving_body.h"
#include "frontend/http/infer_call.h"
#include "frontend/stall_detector.h"

namespace pyruntime {

// Python's side of a session: the socket, zlib, and every other route. No method may throw, destroy
// the session, or call its `receive` or `resume`.
class HttpTransport {
 public:
  // Checks a request's origin and keys.
  virtual std::optional<HttpReply> refusal(const HttpHead& head) = 0;
  // Whether a header of this name becomes a request parameter.
  virtual bool forwards(std::string_view name) = 0;
  // These two are answered through the session's `respond`, perhaps before they return.
  virtual void serve(HttpRequest request) = 0;
  virtual void compress(HttpReply reply) = 0;
  // For a reply that is being streamed: all of it so far has been written, so more may come.
  virtual void resume_stream() = 0;
  // Whether others have had to wait for that stream's client since the last call.
  virtual bool has_stream_blocked_others() = 0;

  // Sends bytes to the client. These may call the session's `set_socket_full`.
  virtual void write(std::string_view first, std::string_view second) = 0;
  virtual void write(BufferRef bytes) = 0;
  // Of those, what the client's host has not acknowledged.
  virtual std::size_t undelivered_bytes() = 0;
  virtual void want_input(bool wants_input) = 0;
  // Bytes have come after the last request that will be read.
  virtual void discard_input() = 0;
  // After a slice of bulk work (frontend/read_fairness.h). If false, `resume` is called later.
  virtual bool count_bulk(std::size_t bytes) = 0;
  // Has `resume` called once the loop has served other connections.
  virtual void resume_soon() = 0;
  // Nothing more will be written or read.
  virtual void finish() = 0;
  // Like `finish`, but without waiting for the client to read what has been written.
  virtual void abort() = 0;

 protected:
  ~HttpTransport() = default;
};

// What all sessions of one port share.
struct HttpEndpoint {
  std::size_t max_body_bytes = 64 << 20;
  bool is_encrypted = false;
  bool serves_inference = false;  // if not, Python gets every request
  bool forwards_headers = false;  // if not, `HttpTransport::forwards` is never called
  bool checks_origin = false;
  // Headers of these names go to `HttpTransport::refusal`, and nowhere else.
  std::vector<std::string> secret_names{};
  bool restricts_inference = false;
  std::map<int, std::string> phrases{};  // of the statuses

  // Python's earlier answers, so that the usual request need not ask.
  std::set<std::string, std::less<>> own_hosts{};
  std::map<std::string, bool, std::less<>> is_forwarded{};
};

// Makes `reservation` cover a body, by the rules of frontend/admission.h. Throws Error.
void admit_http_body(Engine& engine, Reservation& reservation, std::string_view url,
                     std::size_t body_bytes);

// When a connection ends, apart from stalls.
struct HttpTimeLimits {
  Duration read = Duration::max();  // for a request to arrive, from its first byte
  Duration idle = Duration::max();  // for one to begin
};

// Follow each method with `Engine::run_pass`.
class HttpSession final : HttpInferCall::Owner {
 public:
  // `regions` is null unless the endpoint allows shared memory.
  HttpSession(Engine& engine, HttpTransport& transport, HttpEndpoint& endpoint,
              const SharedRegions* regions, HttpTimeLimits time_limits = {});
  HttpSession(const HttpSession&) = delete;
  HttpSession& operator=(const HttpSession&) = delete;
  ~HttpSession() { drop_requests(); }

  // Where the socket's next bytes go. Call `receive` before any other session of this thread does.
  std::span<std::byte> read_buffer() const;
  // The buffer that all sessions of the thread share, and `read_buffer` outside a large body.
  static std::span<std::byte> shared_buffer();
  void receive(std::size_t count);
  // The client has closed its half, which cancels its requests. Returns whether the socket must
  // stay open for the rest of a reply. If it `cannot_wait`, that is written at once.
  bool on_eof(bool cannot_wait);

  // Answers the request that Python has. With `has_more`, the body goes on in the next reply's.
  // `url` names the model whose quota the reply counts against, if the request's own does not.
  void respond(HttpReply reply, bool has_more = false, std::string_view url = {});
  // While the client is behind, no request starts, and a stream should wait.
  bool is_backed_up() const { return is_socket_full_ || !unwritten_.empty(); }
  // Call `resume` once it is no longer so, but not from inside a write.
  void set_socket_full(bool is_full) { is_socket_full_ = is_full; }
  void resume();

  // Reads no request after the one that has begun, and finishes once all are answered.
  void drain();

 private:
  struct Exchange {
    HttpRequest request;
    ArrivingBody body{};
    std::optional<ModelInUrl> model{};  // set if it is inference that is served here
    std::optional<HttpReply> refusal{};
  };

  std::span<std::byte> direct_target() const;
  std::string_view parse(std::string_view bytes);
  void on_head();
  std::optional<HttpReply> check_access(const Exchange& exchange);
  bool forwards(std::string_view name);
  Storage& storage_for(const Exchange& exchange) const;
  void admit(std::size_t body_bytes);
  void on_end();
  void refuse_arriving(HttpReply reply, bool is_last);
  void stop_reading();
  void drop_requests();
  bool has_begun() const { return parser_.is_in_request() && !is_skipping_ && !is_done_; }

  void start_next();
  bool join_body(Exchange& exchange);
  void on_reply(HttpReply reply) override;
  bool takes_tail() const override { return true; }
  std::string reply_head(const HttpReply& reply, bool is_streamed) const;
  void put(std::string start, HttpReply reply);
  void write_slices(bool may_wait = true);
  void hold_reply(std::string_view url, std::size_t bytes);

  void settle();
  void watch_sender();
  void watch_reader();
  void watch_time_limits();

  Engine& engine_;
  HttpTransport& transport_;
  HttpEndpoint& endpoint_;
  const SharedRegions* regions_;
  HttpTimeLimits time_limits_;

  HttpRequestParser parser_;
  std::unique_ptr<Exchange> arriving_;              // from its head to its end
  std::deque<std::unique_ptr<Exchange>> requests_;  // the first is the one being answered
  std::string unparsed_;                            // what came behind two whole requests
  std::size_t parsed_ = 0;                          // of those bytes
  bool is_skipping_ = false;                        // the body of a request that has been refused
  bool owes_continue_ = false;
  bool wants_input_ = true;
  bool is_draining_ = false;
  bool is_done_ = false;  // the last request has been read

  std::shared_ptr<HttpInferCall> call_;
  bool is_answering_ = false;
  bool is_streaming_ = false;
  bool is_resume_due_ = false;
  std::deque<BufferRef> unwritten_;
  UnreadResponse unread_;  // while the client is behind
  bool is_socket_full_ = false;
  bool is_finished_ = false;

  std::int64_t bytes_in_ = 0;
  std::int64_t bytes_out_ = 0;
  StallDetector sender_;
  StallDetector reader_;
  Timer sender_timer_;
  Timer reader_timer_;
  Timer limit_timer_;
  bool is_timing_arrival_ = false;
};

}  // namespace pyruntime
