// Owning wrappers for file descriptors and shared memory, for the pool and the workers' channels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace pyruntime {

// Returns `result`, or throws std::system_error with errno if it is negative.
int checked(int result, const char* operation);

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  Descriptor duplicate() const;

 private:
  int fd_ = -1;
};

enum class Access : std::uint8_t { read_only, read_write };

// A whole memfd, mapped. It has no name, so it goes when its last user does, and it is sealed
// against resizing, so no process can make another's access fault.
class SharedMemory {
 public:
  // Zeroed and sparse: a page costs nothing until it is written.
  SharedMemory(const char* label, std::size_t size);
  SharedMemory(Descriptor file, Access access);
  // A placeholder for GPU memory, which the host cannot map. Touching its addresses crashes.
  SharedMemory(Descriptor file, std::size_t size);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  const Descriptor& file() const { return file_; }
  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

  // Gives whole pages back to the system, in every process.
  void punch(std::size_t offset, std::size_t size) const;

 private:
  Descriptor file_;
  std::size_t size_ = 0;
  std::byte* data_ = nullptr;
};

std::size_t page_size();

inline std::size_t round_up_to_pages(std::size_t size) {
  return (size + page_size() - 1) & ~(page_size() - 1);
}

}  // namespace pyruntime
