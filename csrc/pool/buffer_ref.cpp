#include "pool/buffer_ref.h"

#include <new>

#include "pool/arena.h"

namespace pyruntime {
namespace {

// One allocation holds the block, and its bytes after it.
class alignas(16) HeapBlock final : public Block {
 public:
  explicit HeapBlock(std::size_t size)
      : Block(reinterpret_cast<std::byte*>(this + 1), size, nullptr) {}

 private:
  void destroy() noexcept override {
    this->~HeapBlock();
    ::operator delete(this);
  }
};

}  // namespace

BufferRef BufferRef::on_heap(std::size_t size) {
  if (size > SIZE_MAX / 2) throw std::bad_alloc();
  return BufferRef(*new (::operator new(sizeof(HeapBlock) + size)) HeapBlock(size));
}

int BufferRef::device_of(const Arena& arena) { return arena.device(); }

BufferRef Storage::copy(std::string_view bytes) {
  BufferRef buffer = allocate(bytes.size());
  bytes.copy(reinterpret_cast<char*>(buffer.data()), bytes.size());
  return buffer;
}

}  // namespace pyruntime
