// Sends messages of any length over a Ring (ring.h), each as its size and then its bytes.
//
// The sender builds messages in an Outbox, which holds whatever the ring has no room for yet. The
// receiver's Inbox copies bytes out of the ring and returns each complete Message, whose fields are
// read in the order in which they were put. Both ends are the same build on one machine, so values
// keep their in-memory layout. Every read is from that private copy and is bounds-checked, so a
// faulty worker causes an Error and cannot crash the server.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "ipc/ring.h"

namespace pyruntime {

template <typename T>
concept Plain = std::is_trivially_copyable_v<T> && !std::is_same_v<T, bool>;

class Outbox {
 public:
  explicit Outbox(Ring& ring) : ring_(ring) {}

  // Appends one message. `write` adds its fields with the `put` methods.
  void post(auto write) {
    const std::size_t start = bytes_.size();
    put(std::size_t{});
    write();
    const std::size_t size = bytes_.size() - start - sizeof size;
    std::memcpy(&bytes_[start], &size, sizeof size);
  }

  void post_values(Plain auto... values) {
    post([&] { (put(values), ...); });
  }

  template <Plain T>
  void put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void put_flag(bool flag) { put<std::uint8_t>(flag ? 1 : 0); }
  void put_text(std::string_view bytes) {
    put(bytes.size());
    bytes_ += bytes;
  }

  bool empty() const { return bytes_.empty(); }
  bool has_room() const { return ring_.room() != 0; }

  // Moves what fits to the ring.
  void push() {
    if (empty()) return;
    pushed_ += ring_.write(std::string_view(bytes_).substr(pushed_));
    if (pushed_ < bytes_.size() / 2 + 1) return;
    bytes_.erase(0, std::exchange(pushed_, 0));
    if (empty() && bytes_.capacity() > 16 * Ring::capacity) bytes_.shrink_to_fit();
  }

 private:
  RingWriter ring_;
  std::string bytes_;
  std::size_t pushed_ = 0;
};

class Message {
 public:
  explicit Message(std::string_view bytes) : rest_(bytes) {}

  template <Plain T>
  T take() {
    T value;
    std::memcpy(&value, take_bytes(sizeof value).data(), sizeof value);
    return value;
  }
  bool take_flag() { return take<std::uint8_t>() != 0; }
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

  bool has_unread() const { return ring_.available() != 0; }

  // Moves all bytes out of the ring, and returns whether there were any. This invalidates the
  // messages that `next` has returned.
  bool pull() {
    bytes_.erase(0, std::exchange(taken_, 0));
    if (bytes_.empty() && bytes_.capacity() > 16 * Ring::capacity) bytes_.shrink_to_fit();
    return ring_.read(bytes_) != 0;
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
  RingReader ring_;
  std::string bytes_;
  std::size_t taken_ = 0;
};

}  // namespace pyruntime
