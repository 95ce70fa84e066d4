// Runs one GrpcCall for the grpcio transport, so that it follows the same rules as on the native
// one. grpcio has already done the HTTP/2, and passes whole messages in and out.
//
// pyruntime/frontends/grpc/grpcio.py makes one for each call. Follow each method, here or on the
// call, with `Engine::run_pass`.
#pragma once

#include <arpa/inet.h>

#include <cstring>
#include <functional>

#include "engine/engine.h"
#include "frontend/grpc/call.h"

namespace pyruntime {

class GrpcioSession final : GrpcCall::Connection, Flushable {
 public:
  // `on_change` runs at the end of a pass in which `wants_message`, `next_message` or the call's
  // status may have changed. The transport's `write` and `finish` are never called.
  GrpcioSession(Engine& engine, GrpcTransport& transport, const GrpcSettings& settings,
                std::shared_ptr<ConnectionQuota> quota, std::function<void()> on_change)
      : engine_(engine),
        transport_(transport),
        settings_(settings),
        quota_(std::move(quota)),
        on_change_(std::move(on_change)),
        // A message is already whole here, so it is admitted when it has been decoded.
        call_(0, engine, transport, *this, settings_, SIZE_MAX) {}

  ~GrpcioSession() { engine_.withdraw(*this); }

  GrpcCall* find(StreamId) { return &call_; }
  const GrpcCall& call() const { return call_; }
  void start(const Headers& headers) {
    call_.on_header("content-type", "application/grpc");  // grpcio has checked it
    for (const auto& [name, value] : headers) call_.on_header(name, value);
    call_.on_headers_end();
    call_.advance();
  }

  void drain() { call_.drain(); }

  bool wants_message() const { return wants_message_; }
  // `is_last` says that the client sends no more.
  void receive(std::optional<std::string_view> message, bool is_last) {
    wants_message_ = false;
    if (message) {
      std::array<char, grpc_prefix_bytes> prefix{};  // a zero for "not compressed", and the size
      const std::uint32_t size = htonl(static_cast<std::uint32_t>(message->size()));
      std::memcpy(&prefix[1], &size, sizeof size);
      call_.on_data({prefix.data(), prefix.size()});
      call_.on_data(*message);
    }
    if (is_last) call_.on_half_close();
    call_.advance();
  }

  // The next message for the client, if there is one. It counts as unread until `on_written`.
  std::optional<std::string_view> next_message() {
    const std::string_view unsent = call_.unsent().front();
    if (unsent.empty()) return std::nullopt;
    std::uint32_t size = 0;
    std::memcpy(&size, &unsent[1], sizeof size);
    size = ntohl(size);
    writing_bytes_ = grpc_prefix_bytes + size;
    check_for_stall();
    return call_.unsent().front().substr(grpc_prefix_bytes, size);
  }

  void on_written() {
    stall_timer_.clear();
    call_.on_sent(std::exchange(writing_bytes_, 0));
    call_.advance();
  }

 private:
  // grpcio cannot take a message back, so dropping a reader releases only its reservation.
  void check_for_stall() {
    const Instant now = Engine::now();
    if (call_.check_for_stall(now, ClientWait::read_message)) {
      const Instant due = now + StallDetector::check_period(ClientWait::read_message);
      stall_timer_.set(engine_.core().timers(), due, [this] { check_for_stall(); });
    } else if (call_.unsent().empty()) {
      writing_bytes_ = 0;
      transport_.abort();
    }
  }

  void on_output(GrpcCall&) override { engine_.flush_later(*this); }
  void on_consumed(StreamId, std::size_t) override {}
  void on_input_wanted() override {
    if (!std::exchange(wants_message_, true)) engine_.flush_later(*this);
  }

  bool forwards(std::string_view name) override { return transport_.forwards(name); }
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
