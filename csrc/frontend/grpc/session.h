// One connection of the native gRPC transport. It runs HTTP/2 with libnghttp2, and has a GrpcCall
// for each stream. It owns no socket: pyruntime/frontends/grpc/native.py gives it the bytes that it
// reads, and writes the bytes that it gets through GrpcTransport.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/engine.h"
#include "frontend/grpc/call.h"
#include "frontend/grpc/http2_guard.h"

struct nghttp2_session;

namespace pyruntime {

// A session writes at the end of the engine's pass, so follow each method, here or on one of its
// calls, with `Engine::run_pass`.
class GrpcSession final : GrpcCall::Connection, Flushable {
 public:
  GrpcSession(Engine& engine, GrpcTransport& transport, GrpcSettings settings);
  GrpcSession(const GrpcSession&) = delete;
  GrpcSession& operator=(const GrpcSession&) = delete;
  ~GrpcSession() { engine_.withdraw(*this); }  // cancels the calls that are open

  // Where the socket's next bytes go. Call `receive` before any other session of this thread does.
  std::span<std::byte> read_buffer();
  void receive(std::size_t count);
  // While this is false, `read_buffer` is one buffer that all sessions of the thread share.
  bool is_in_large_frame() const;

  // Null if the client has left the call.
  GrpcCall* find(StreamId id) {
    const auto found = calls_.find(id);
    return found == calls_.end() ? nullptr : &found->second;
  }

  // While the socket is full, replies wait in their calls, whose number is bounded.
  void pause_writing() { is_paused_ = true; }
  void resume_writing();
  // See `GrpcTransport::count_bulk`.
  bool awaits_bulk_turn() const { return is_yielding_ || !behind_.empty(); }
  void resume_bulk();

  // Takes no new call, and finishes once the open ones have ended.
  void drain();

 private:
  struct Callbacks;

  std::size_t slice_bytes() const { return bulk_slice_bytes(settings_.is_encrypted); }
  BufferRef direct_target();
  void go_away(std::uint32_t error_code, std::string_view reason = {});
  void on_client_ping();
  void keep_alive();
  void wake(StreamId id) {
    if (awake_.empty() || awake_.back() != id) awake_.push_back(id);
  }
  bool advance_calls();
  void watch_for_stalls();
  bool do_unread_calls_block_others();
  void on_close(StreamId id);

  void on_output(GrpcCall& call) override;
  void on_consumed(StreamId id, std::size_t bytes) override;
  bool may_copy(StreamId id, std::size_t bytes) override;
  bool forwards(std::string_view name) override;
  const std::shared_ptr<ConnectionQuota>& quota() const override { return quota_; }

  void begin_reply(GrpcCall& call);
  void want_flush() { engine_.flush_later(*this); }
  void flush() override;
  void send();
  void write_out() {
    if (!out_.empty()) transport_.write(out_);
    out_.clear();
  }

  Engine& engine_;
  GrpcTransport& transport_;
  GrpcSettings settings_;
  std::shared_ptr<ConnectionQuota> quota_;
  std::map<std::string, bool, std::less<>> is_forwarded_;  // a cache of `GrpcTransport::forwards`
  std::unordered_map<StreamId, GrpcCall> calls_;
  std::unique_ptr<nghttp2_session, void (*)(nghttp2_session*)> session_;
  Http2Guard http2_guard_;
  std::vector<StreamId> awake_;   // calls that may advance, once libnghttp2 has returned
  std::vector<StreamId> behind_;  // calls that advance at `resume_bulk`
  StreamId frame_stream_ = 0;
  std::size_t frame_unread_ = 0;  // of the DATA frame that is arriving
  std::string& out_;              // only `send` uses it, and leaves it empty
  Timer stall_timer_;
  Keepalive keepalive_;
  Timer keepalive_timer_;
  bool has_heard_ = false;    // from the client, since the last check for stalls
  bool is_yielding_ = false;  // it writes nothing until `resume_bulk`
  bool has_freed_tensors_ = false;
  bool is_paused_ = false;
  bool is_draining_ = false;
  bool is_broken_ = false;
  bool is_closing_ = false;  // it closes once what is queued has been written
  bool is_finished_ = false;
};

}  // namespace pyruntime
