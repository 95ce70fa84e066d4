// A single-producer, single-consumer byte ring in shared memory.
//
// Each channel between the server and a worker has one Ring for each direction. One process wraps
// it in a RingWriter and the other in a RingReader. Neither ever blocks. message.h frames the
// bytes.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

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

class RingWriter {
 public:
  explicit RingWriter(Ring& ring) : ring_(ring) {}

  std::size_t room() const { return Ring::capacity - ring_distance(written_, ring_.read); }

  // Writes as much as fits, and returns how much that was.
  std::size_t write(std::string_view bytes) {
    const std::size_t free = room();
    if (free == Ring::capacity) ring_.origin.store(origin_ = written_, std::memory_order_relaxed);
    bytes = bytes.substr(0, free);
    const std::size_t start = (written_ - origin_) % Ring::capacity;
    const std::size_t first = bytes.copy(&ring_.bytes[start], Ring::capacity - start);
    bytes.copy(ring_.bytes.data(), bytes.size() - first, first);
    ring_.written = written_ += bytes.size();
    return bytes.size();
  }

 private:
  Ring& ring_;
  std::uint64_t written_ = 0;
  std::uint64_t origin_ = 0;
};

class RingReader {
 public:
  explicit RingReader(Ring& ring) : ring_(ring) {}

  std::size_t available() const { return ring_distance(ring_.written, read_); }

  // Appends all there is, and returns how much that was.
  std::size_t read(std::string& out) {
    const std::size_t size = available();
    if (size == 0) return 0;
    const std::size_t start = (read_ - ring_.origin) % Ring::capacity;
    const std::size_t first = std::min(size, Ring::capacity - start);
    out.append(&ring_.bytes[start], first).append(ring_.bytes.data(), size - first);
    ring_.read = read_ += size;
    return size;
  }

 private:
  Ring& ring_;
  std::uint64_t read_ = 0;
};

}  // namespace pyruntime
