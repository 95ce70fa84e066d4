// Reference-counted handles to tensor bytes, in the server's process. Every Tensor holds a
// `BufferRef`, so passing a tensor from one model to the next copies no bytes.
#pragma once

#include <new>
#include <string_view>

#include "base/status.h"
#include "pool/arena.h"

namespace pyruntime {

// One allocation, in a shared arena or on the heap. The count is not atomic, so all references to
// one block must belong to one thread at a time.
class Block {
 public:
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

 protected:
  Block(std::byte* data, std::size_t size, const Arena* arena)
      : data_(data), size_(size), arena_(arena) {}
  virtual ~Block() = default;

  // Whether a model still owns these bytes, and has only lent them for a call that it made.
  virtual bool is_borrowed() const { return false; }

  // Called when the last reference goes.
  virtual void destroy() noexcept = 0;

 private:
  friend class BufferRef;
  std::byte* data_;
  std::size_t size_;
  const Arena* arena_;
  std::size_t references_ = 0;
};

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

// One reference to part of a block. The last one to go returns the block to its owner.
class [[nodiscard]] BufferRef {
 public:
  BufferRef() = default;  // no bytes
  explicit BufferRef(Block& block) : BufferRef(&block, block.data_, block.size_) {}
  BufferRef(BufferRef&& other) noexcept { swap(other); }
  BufferRef& operator=(BufferRef&& other) noexcept {
    BufferRef(std::move(other)).swap(*this);
    return *this;
  }
  ~BufferRef() {
    if (block_ != nullptr && --block_->references_ == 0) block_->destroy();
  }

  // Uninitialised private memory, aligned for any element type. Any thread may ask.
  static BufferRef on_heap(std::size_t size) {
    if (size > SIZE_MAX / 2) throw std::bad_alloc();
    return BufferRef(*new (::operator new(sizeof(HeapBlock) + size)) HeapBlock(size));
  }

  BufferRef share() const { return {block_, data_, size_}; }
  BufferRef slice(std::size_t offset, std::size_t size) const {
    invariant(offset <= size_ && size <= size_ - offset);
    return {block_, data_ + offset, size};
  }

  // Whether these bytes can be overwritten without anybody else seeing it.
  bool is_exclusive() const {
    return block_ == nullptr || (block_->references_ == 1 && !is_borrowed());
  }
  // If so, the bytes may change once the call that they came with has ended.
  bool is_borrowed() const { return block_ != nullptr && block_->is_borrowed(); }
  Block* block() const { return block_; }
  // All that this reference keeps from being freed, such as a whole batch's output.
  std::size_t block_size() const { return block_ == nullptr ? 0 : block_->size_; }
  // Null for bytes on the heap.
  const Arena* arena() const { return block_ == nullptr ? nullptr : block_->arena_; }

  int device() const { return arena() == nullptr ? on_host : arena()->device(); }
  bool is_on_device() const { return device() != on_host; }

  // On a GPU, this only says where in their arena the bytes are, and reading them crashes.
  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }
  std::string_view view() const { return {reinterpret_cast<const char*>(data_), size_}; }

 private:
  BufferRef(Block* block, std::byte* data, std::size_t size)
      : block_(block), data_(data), size_(size) {
    if (block_ != nullptr) ++block_->references_;
  }
  void swap(BufferRef& other) noexcept {
    std::swap(block_, other.block_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  Block* block_ = nullptr;
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

// Where a codec puts the tensors it reads. This one uses the heap, and suits any thread; the
// loop's thread uses the Pool.
class Storage {
 public:
  Storage() = default;
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  virtual ~Storage() = default;

  // Uninitialised, and aligned to 16 bytes at least.
  virtual BufferRef allocate(std::size_t size) { return BufferRef::on_heap(size); }

  virtual BufferRef copy(std::string_view bytes) {
    BufferRef buffer = allocate(bytes.size());
    bytes.copy(reinterpret_cast<char*>(buffer.data()), bytes.size());
    return buffer;
  }
};

}  // namespace pyruntime
