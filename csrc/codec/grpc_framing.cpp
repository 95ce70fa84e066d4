#include "codec/grpc_framing.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <utility>

#include "codec/request_rules.h"

namespace pyruntime {
namespace {

constexpr std::size_t max_status_bytes = 2048;  // percent-encoding may triple it
constexpr std::size_t end_alignment = 16;
constexpr std::array<std::string_view, 2> encodings{"gzip", "deflate"};

std::optional<Duration> timeout_unit(char letter) {
  using namespace std::chrono_literals;
  constexpr std::array<Duration, 6> units{1h, 1min, 1s, 1ms, 1us, 1ns};
  const std::size_t index = std::string_view("HMSmun").find(letter);
  return index < units.size() ? std::optional(units[index]) : std::nullopt;
}

}  // namespace

int grpc_code(Code code) {
  switch (code) {
    case Code::ok:
      return 0;
    case Code::cancelled:
      return 1;
    case Code::unknown:
    case Code::step_failed:
      return 2;
    case Code::invalid_argument:
      return 3;
    case Code::deadline_exceeded:
      return 4;
    case Code::not_found:
      return 5;
    case Code::already_exists:
      return 6;
    case Code::unsupported:
      return 12;
    case Code::internal:
      return 13;
    case Code::unavailable:
      return 14;
  }
  return 2;
}

std::string shorten_status(std::string_view message) {
  if (message.size() <= max_status_bytes) return std::string(message);
  std::size_t end = max_status_bytes;
  while (end > 0 && (message[end] & 0xC0) == 0x80) --end;  // not inside a UTF-8 character
  return text(message.substr(0, end), "...");
}

std::string percent_encode(std::string_view message) {
  constexpr std::string_view digits = "0123456789ABCDEF";
  std::string out;
  for (std::size_t i = 0; i < message.size(); ++i) {
    const auto byte = static_cast<unsigned char>(message[i]);
    // HTTP/2 forbids a space at either end of a value.
    const bool is_inner_space = byte == ' ' && i > 0 && i + 1 < message.size();
    if (is_inner_space || (byte > ' ' && byte <= '~' && byte != '%')) {
      out += message[i];
    } else {
      out += {'%', digits[byte >> 4], digits[byte & 0xF]};
    }
  }
  return out;
}

std::optional<Duration> parse_grpc_timeout(std::string_view value) {
  if (value.empty()) return std::nullopt;
  const char* first = &value.front();
  const char* last = &value.back();
  std::uint64_t count = 0;
  const auto [end, error] = std::from_chars(first, last, count);
  const std::optional<Duration> unit = timeout_unit(*last);
  if (error != std::errc() || end != last || !unit) return std::nullopt;
  if (std::cmp_greater(count, Duration::max() / *unit)) return Duration::max();
  return *unit * static_cast<std::int64_t>(count);
}

void check_encoding(std::string_view encoding) {
  if (std::ranges::count(encodings, encoding) != 0) return;
  if (encoding.empty() || encoding == "identity") {
    throw Error(Code::internal,
                "the message is marked as compressed, but no grpc-encoding says how");
  }
  throw Error(Code::unsupported,
              text("grpc-encoding '", encoding, "' is not supported; use gzip or deflate"));
}

std::string_view choose_encoding(std::string_view accepted) {
  for (const std::string_view encoding : encodings) {
    for (std::size_t start = 0, end = 0; start < accepted.size(); start = end + 1) {
      end = std::min(accepted.find_first_of(", \t", start), accepted.size());
      if (accepted.substr(start, end - start) == encoding) return encoding;
    }
  }
  return {};
}

void write_grpc_prefix(char* prefix, std::size_t size, bool is_compressed) {
  if (size > max_grpc_message_bytes) {
    throw Error(Code::internal, text("the reply has ", size, " bytes, and a gRPC message holds ",
                                     max_grpc_message_bytes, "; ask for fewer outputs or rows"));
  }
  prefix[0] = is_compressed ? 1 : 0;
  for (std::size_t i = 1; i < grpc_prefix_bytes; ++i) {
    prefix[i] = static_cast<char>(size >> (8 * (grpc_prefix_bytes - 1 - i)));
  }
}

BufferRef allocate_message(std::size_t size, Storage& storage) {
  const std::size_t padding = (end_alignment - size % end_alignment) % end_alignment;
  return storage.allocate(padding + size).slice(padding, size);
}

BufferRef copy_message(std::string_view message, Storage& storage) {
  BufferRef copy = allocate_message(message.size(), storage);
  message.copy(reinterpret_cast<char*>(copy.data()), message.size());
  return copy;
}

std::string_view MessageReader::read(std::string_view bytes, Storage& storage) {
  if (prefix_filled_ < prefix_.size()) {
    const std::size_t count =
        bytes.copy(prefix_.data() + prefix_filled_, prefix_.size() - prefix_filled_);
    prefix_filled_ += count;
    bytes.remove_prefix(count);
    if (prefix_filled_ == prefix_.size()) allocate(storage);
  }
  const std::size_t count = std::min(bytes.size(), message_.size() - filled_);
  void* target = message_.data() + filled_;
  if (count > 0 && target != bytes.data()) std::memmove(target, bytes.data(), count);
  filled_ += count;
  if (!is_skipping_) return bytes.substr(count);
  const std::size_t dropped = std::min(bytes.size(), beyond_);
  beyond_ -= dropped;
  return bytes.substr(dropped);
}

void MessageReader::make_room(Storage& storage) {
  BufferRef whole = allocate_message(size(), storage);
  std::memcpy(whole.data(), message_.data(), filled_);
  message_ = std::move(whole);
  beyond_ = 0;
}

void MessageReader::allocate(Storage& storage) {
  std::size_t size = 0;
  for (std::size_t i = 1; i < prefix_.size(); ++i) {
    size = size << 8 | static_cast<unsigned char>(prefix_[i]);
  }
  if (size > max_grpc_message_bytes) {
    refuse("the message has ", size, " bytes; the limit is ", max_grpc_message_bytes);
  }
  message_ = allocate_message(std::min(size, head_bytes_), storage);
  beyond_ = size - message_.size();
}

BufferRef MessageReader::take() {
  if (!is_whole()) refuse_unfinished();
  prefix_filled_ = filled_ = 0;
  is_skipping_ = false;
  return std::move(message_);
}

void MessageReader::refuse_unfinished() const {
  if (prefix_filled_ < prefix_.size()) refuse("the request ended before its message began");
  refuse("the request ended after ", filled_, " of its message's ", size(), " bytes");
}

}  // namespace pyruntime
