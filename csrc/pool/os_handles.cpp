#include "pool/os_handles.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace pyruntime {
namespace {

Descriptor sealed_file(const char* label, std::size_t size) {
  Descriptor file(checked(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create"));
  checked(ftruncate(file.get(), static_cast<off_t>(size)), "ftruncate");
  checked(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "F_ADD_SEALS");
  return file;
}

}  // namespace

int checked(int result, const char* operation) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), operation);
  return result;
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

Descriptor Descriptor::duplicate() const {
  return Descriptor(checked(fcntl(fd_, F_DUPFD_CLOEXEC, 0), "dup"));
}

SharedMemory::SharedMemory(const char* label, std::size_t size)
    : SharedMemory(sealed_file(label, size), Access::read_write) {}

SharedMemory::SharedMemory(Descriptor file, Access access) : file_(std::move(file)) {
  struct stat info{};
  checked(fstat(file_.get(), &info), "fstat");
  size_ = static_cast<std::size_t>(info.st_size);
  const int protection = access == Access::read_only ? PROT_READ : PROT_READ | PROT_WRITE;
  void* address = mmap(nullptr, size_, protection, MAP_SHARED | MAP_NORESERVE, file_.get(), 0);
  if (address == MAP_FAILED && errno == ENOMEM) {
    checked(-1,
            "no address space is left for shared memory. The server takes --pool-byte-size of it "
            "for itself and for each worker, so lower that, or raise ulimit -v");
  }
  checked(address == MAP_FAILED ? -1 : 0, "mmap");
  data_ = static_cast<std::byte*>(address);
  // Dumping a core would first fill every hole.
  madvise(address, size_, MADV_DONTDUMP);
}

SharedMemory::SharedMemory(Descriptor file, std::size_t size)
    : file_(std::move(file)), size_(size) {
  void* address = mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  checked(address == MAP_FAILED ? -1 : 0, "mmap");
  data_ = static_cast<std::byte*>(address);
}

SharedMemory::~SharedMemory() { munmap(data_, size_); }

void SharedMemory::punch(std::size_t offset, std::size_t size) const {
  // Should this fail, the pages only stay for longer.
  fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(size));
}

std::size_t page_size() {
  static const auto size = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return size;
}

}  // namespace pyruntime
