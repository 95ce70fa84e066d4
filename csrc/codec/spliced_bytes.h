// Bytes on their way out, among which large tensors are referred to rather than copied.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "pool/buffer_ref.h"

namespace pyruntime {

class SplicedBytes {
 public:
  // With `may_splice` false, `append` copies too, so all is in `text`.
  explicit SplicedBytes(bool may_splice = false) : may_splice_(may_splice) {}

  // What has been written in place. An encoder appends to it directly.
  std::string& text() { return text_; }
  void append(const BufferRef& bytes) {
    if (!splices(bytes)) {
      text_ += bytes.view();
      return;
    }
    splices_.push_back({text_.size(), bytes.share(), bytes.size()});
    spliced_ += bytes.size();
  }
  // The memory limit counts an unread reply at its own size, so it must not keep far more.
  bool splices(const BufferRef& bytes) const {
    return may_splice_ && bytes.size() >= min_spliced_bytes && !bytes.is_borrowed() &&
           bytes.block_size() < 2 * bytes.size();
  }

  // Takes back all that was appended since `text` had this size, which was before a splice's
  // header.
  void cut_back(std::size_t text_size) {
    text_.resize(text_size);
    for (; !splices_.empty() && splices_.back().offset > text_size; splices_.pop_back()) {
      spliced_ -= splices_.back().bytes.size();
    }
  }

  // The same bytes that `cut_back` would take, in order.
  std::vector<BufferRef> pieces_since(std::size_t text_size) const {
    Storage heap;
    std::vector<BufferRef> pieces;
    for (const Splice& splice : splices_) {
      if (splice.offset <= text_size) continue;
      pieces.push_back(heap.copy({&text_[text_size], splice.offset - text_size}));
      pieces.push_back(splice.bytes.share());
      text_size = splice.offset;
    }
    pieces.push_back(heap.copy(std::string_view(text_).substr(text_size)));
    return pieces;
  }

  // Of what has not been consumed.
  std::size_t size() const { return text_.size() - consumed_ + spliced_; }
  // What it keeps in memory. A tensor is freed only once all of it has been consumed.
  std::size_t held_bytes() const {
    return size() + (splices_.empty() ? 0 : splices_.front().whole - splices_.front().bytes.size());
  }
  bool empty() const { return size() == 0; }
  // Its first bytes that lie together.
  std::string_view front() const {
    if (is_at_splice()) return splices_.front().bytes.view();
    const std::size_t end = splices_.empty() ? text_.size() : splices_.front().offset;
    return {text_.data() + consumed_, end - consumed_};
  }
  // Drops up to `front().size()` bytes. Returns whether that let go of a tensor.
  bool consume(std::size_t count) {
    if (!is_at_splice()) {
      consumed_ += count;
      return false;
    }
    BufferRef& bytes = splices_.front().bytes;
    bytes = bytes.slice(count, bytes.size() - count);
    spliced_ -= count;
    if (bytes.size() != 0) return false;
    splices_.erase(splices_.begin());
    return true;
  }
  // Removes what has been consumed from `text`.
  void compact() {
    for (Splice& splice : splices_) splice.offset -= consumed_;
    text_.erase(0, std::exchange(consumed_, 0));
  }
  // Drops everything, and frees its memory.
  void clear() {
    std::string().swap(text_);
    splices_.clear();
    consumed_ = spliced_ = 0;
  }

 private:
  static constexpr std::size_t min_spliced_bytes = 16 << 10;

  struct Splice {
    std::size_t offset;  // in `text_`, of the byte that follows it
    BufferRef bytes;     // what has not been consumed
    std::size_t whole;
  };

  bool is_at_splice() const { return !splices_.empty() && splices_.front().offset == consumed_; }

  std::string text_;
  std::vector<Splice> splices_;
  std::size_t consumed_ = 0;  // of `text_`
  std::size_t spliced_ = 0;   // bytes in `splices_`
  bool may_splice_;
};

}  // namespace pyruntime
