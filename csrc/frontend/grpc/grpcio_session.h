// Runs one GrpcCall for the grpcio transport, so that it follows the same rules as on the native
// one. grpcio has already done the HTTP/2, and passes whole messages in and out.
//
// pyruntime/frontends/grpc/grpcio.py makes one for each call. Follow each method, here or on the
// call, with `Engine::run_pass`.
#pragma once

#include <functional>

#include "engine/engine.h"
#include "frontend/grpc/call.h"

namespace pyruntime {

class GrpcioSession final : GrpcCall::Connection, Flushable {
 public:
  // `on_change` runs at the end of a pass in which `wants_message`, `next_message` or the call's
  // status may have changed. The transport's `write` and `finish` are never called.
  GrpcioSession(Engine& engine, GrpcTransport& transport, const GrpcSettings& settings,
                std::shared_ptr<ConnectionQuota> quota, std::function<void()> on_change);
  ~GrpcioSession() { engine_.withdraw(*this); }

  GrpcCall* find(StreamId) { return &call_; }
  const GrpcCall& call() const { return call_; }
  void start(const Headers& headers);
  void drain() { call_.drain(); }

  bool wants_message() const { return wants_message_; }
  // `is_last` says that the client sends no more.
  void receive(std::optional<std::string_view> message, bool is_last);

  // The next message for the client, if there is one. It counts as unread until `on_written`.
  std::optional<std::string_view> next_message();
  void on_written();

 private:
  void check_for_stall();

  void on_output(GrpcCall&) override { engine_.flush_later(*this); }
  void on_consumed(StreamId, std::size_t) override {}
  void on_input_wanted() override;
  bool forwards(std::string_view name) override {
    return settings_.forwards_metadata && transport_.forwards(name);
  }
  const std::shared_ptr<ConnectionQuota>& quota() const override { return quota_; }
  void flush() override { on_change_(); }

  Engine& engine_;
  GrpcTransport& transport_;
  GrpcSettings settings_;
  std::shared_ptr<ConnectionQuota> quota_;
  std::function<void()> on_change_;
  GrpcCall call_;
  Timer stall_timer_;
  std::size_t writing_bytes_ = 0;  // of the message that grpcio is sending, with its prefix
  bool wants_message_ = false;
};

}  // namespace pyruntime
