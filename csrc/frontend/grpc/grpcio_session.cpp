#include "frontend/grpc/grpcio_session.h"

#include <arpa/inet.h>

#include <cstring>

namespace pyruntime {

GrpcioSession::GrpcioSession(Engine& engine, GrpcTransport& transport, const GrpcSettings& settings,
                             std::shared_ptr<ConnectionQuota> quota,
                             std::function<void()> on_change)
    : engine_(engine),
      transport_(transport),
      settings_(settings),
      quota_(std::move(quota)),
      on_change_(std::move(on_change)),
      call_(0, engine, transport, *this, settings_) {}

void GrpcioSession::start(const Headers& headers) {
  call_.on_header("content-type", "application/grpc");  // grpcio has checked it
  for (const auto& [name, value] : headers) call_.on_header(name, value);
  call_.on_headers_end();
  call_.advance();
}

void GrpcioSession::on_input_wanted() {
  if (!std::exchange(wants_message_, true)) engine_.flush_later(*this);
}

void GrpcioSession::receive(std::optional<std::string_view> message, bool is_last) {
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

std::optional<std::string_view> GrpcioSession::next_message() {
  const std::string_view unsent = call_.unsent();
  if (unsent.empty()) return std::nullopt;
  std::uint32_t size = 0;
  std::memcpy(&size, &unsent[1], sizeof size);
  size = ntohl(size);
  writing_bytes_ = grpc_prefix_bytes + size;
  check_for_stall();
  return call_.unsent().substr(grpc_prefix_bytes, size);
}

void GrpcioSession::on_written() {
  stall_timer_.clear();
  call_.on_sent(std::exchange(writing_bytes_, 0));
  call_.advance();
}

// grpcio cannot take a message back, so a dropped reader's only stops counting against the limit.
void GrpcioSession::check_for_stall() {
  const Instant now = Engine::now();
  if (call_.check_for_stall(now, ClientWait::read_message)) {
    const Instant due = now + StallDetector::check_period(ClientWait::read_message);
    stall_timer_.set(engine_.core().timers(), due, [this] { check_for_stall(); });
  } else if (call_.unsent().empty()) {
    writing_bytes_ = 0;
    transport_.abort();
  }
}

}  // namespace pyruntime
