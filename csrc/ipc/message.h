// Sends messages of any length, each as its size and then its bytes, over a Ring: a buffer in
// shared memory with one writer and one reader, neither of which ever blocks. Each channel between
// the server and a worker has one Ring for each direction.
//
// The sender builds messages in an Outbox, which holds whatever the ring has no room for yet. The
// receiver's Inbox copies bytes out of the ring and returns each complete Message, whose fields are
// read in the order in which they were put. Both ends are the same build on one machine, so values
// keep their in-memory layout. Every read is from that private copy and is bounds-checked, so a
// faulty worker causes an Error and cannot crash the server.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/status.h"

namespace pyruntime {

// Zeroed memory is an empty ring. `written` and `read` count bytes, and only increase. Each side
// keeps a private copy of its own counter and checks the other's, so the server stays within the
// buffer whatever a faulty worker writes here.
struct Ring {
  static constexpr std::size_t capacity = std::size_t{64} * 1024;

  alignas(64) std::atomic<std::uint64_t> written;
  // The value of `written` that corresponds to `bytes[0]`. When the ring is empty the writer starts
  // there again, because that memory is still in the cache.
  std::atomic<std::uint64_t> origin;
  alignas(64) std::atomic<std::uint64_t> read;
  alignas(64) std::array<char, capacity> bytes;
};

inline std::size_t ring_distance(std::uint64_t written, std::uint64_t read) {
  if (written - read > Ring::capacity) throw Error(Code::internal, "its channel is corrupt");
  return written - read;
}

class Outbox {
 public:
  // `on_post` is called for each message, so that the owner knows that it has to `push`.
  explicit Outbox(Ring& ring, std::function<void()> on_post = {})
      : ring_(ring), on_post_(std::move(on_post)) {}

  // Appends one message. `write` adds its fields with the `put` methods.
  void post(auto write) {
    if (on_post_) on_post_();
    const std::size_t start = bytes_.size();
    put(std::size_t{});
    write();
    const std::size_t size = bytes_.size() - start - sizeof size;
    std::memcpy(&bytes_[start], &size, sizeof size);
  }

  void post_values(const auto&... values) {
    post([&] { put(values...); });
  }

  // Appends fields. Each is text, or a value that is trivially copyable.
  template <typename... Values>
  void put(const Values&... values) {
    (put_one(values), ...);
  }
  // Appends a list of such fields, after its length.
  void put_list(const auto& items) {
    put(items.size());
    for (const auto& item : items) put(item);
  }

  bool empty() const { return bytes_.empty(); }
  bool has_room() const { return room() != 0; }

  // Moves what fits to the ring.
  void push() {
    if (empty()) return;
    const std::size_t free = room();
    if (free == Ring::capacity) ring_.origin.store(origin_ = written_, std::memory_order_relaxed);
    const std::string_view bytes = std::string_view(bytes_).substr(pushed_, free);
    const std::size_t start = (written_ - origin_) % Ring::capacity;
    const std::size_t first = bytes.copy(&ring_.bytes[start], Ring::capacity - start);
    bytes.copy(ring_.bytes.data(), bytes.size() - first, first);
    ring_.written = written_ += bytes.size();
    pushed_ += bytes.size();
    if (pushed_ < bytes_.size() / 2 + 1) return;
    bytes_.erase(0, std::exchange(pushed_, 0));
    if (empty() && bytes_.capacity() > 16 * Ring::capacity) bytes_.shrink_to_fit();
  }

 private:
  std::size_t room() const { return Ring::capacity - ring_distance(written_, ring_.read); }

  template <typename T>
  void put_one(const T& value) {
    if constexpr (std::is_convertible_v<T, std::string_view>) {
      const std::string_view bytes = value;
      put_one(bytes.size());
      bytes_ += bytes;
    } else {
      static_assert(std::is_trivially_copyable_v<T>);
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    }
  }

  Ring& ring_;
  std::function<void()> on_post_;
  std::uint64_t written_ = 0;
  std::uint64_t origin_ = 0;
  std::string bytes_;
  std::size_t pushed_ = 0;
};

class Message {
 public:
  explicit Message(std::string_view bytes) : rest_(bytes) {}

  template <typename T>
  T take() {
    if constexpr (std::is_same_v<T, std::string>) {
      return std::string(take_text());
    } else if constexpr (std::is_same_v<T, bool>) {
      return take<std::uint8_t>() != 0;  // the byte may be neither 0 nor 1
    } else {
      static_assert(std::is_trivially_copyable_v<T> && !std::is_same_v<T, std::string_view>);
      T value;
      std::memcpy(&value, take_bytes(sizeof value).data(), sizeof value);
      return value;
    }
  }
  std::string_view take_text() { return take_bytes(take<std::size_t>()); }
  std::string_view take_rest() { return take_bytes(rest_.size()); }
  // Reads the length of a list, and checks it: each item must take at least one byte.
  std::size_t take_count() {
    const auto count = take<std::size_t>();
    expect(count <= rest_.size());
    return count;
  }

  static void expect(bool holds) {
    if (!holds) throw Error(Code::internal, "it sent a malformed message");
  }

 private:
  std::string_view take_bytes(std::size_t size) {
    expect(size <= rest_.size());
    const std::string_view bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return bytes;
  }

  std::string_view rest_;
};

class Inbox {
 public:
  explicit Inbox(Ring& ring) : ring_(ring) {}

  bool has_unread() const { return ring_distance(ring_.written, read_) != 0; }

  // Moves all bytes out of the ring, and returns whether there were any. This invalidates the
  // messages that `next` has returned.
  bool pull() {
    bytes_.erase(0, std::exchange(taken_, 0));
    if (bytes_.empty() && bytes_.capacity() > 16 * Ring::capacity) bytes_.shrink_to_fit();
    const std::size_t size = ring_distance(ring_.written, read_);
    if (size == 0) return false;
    const std::size_t start = (read_ - ring_.origin) % Ring::capacity;
    const std::size_t first = std::min(size, Ring::capacity - start);
    bytes_.append(&ring_.bytes[start], first).append(ring_.bytes.data(), size - first);
    ring_.read = read_ += size;
    return true;
  }

  // The next message, if all of it has been pulled.
  std::optional<Message> next() {
    const std::string_view rest = std::string_view(bytes_).substr(taken_);
    std::size_t size = 0;
    if (rest.size() < sizeof size) return std::nullopt;
    std::memcpy(&size, rest.data(), sizeof size);
    if (size > rest.size() - sizeof size) return std::nullopt;
    taken_ += sizeof size + size;
    return Message(rest.substr(sizeof size, size));
  }

 private:
  Ring& ring_;
  std::uint64_t read_ = 0;
  std::string bytes_;
  std::size_t taken_ = 0;
};

}  // namespace pyruntime
