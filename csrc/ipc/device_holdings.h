// The parts of DeviceMemory that only it sees.
#pragma once

#include "ipc/device_memory.h"

namespace pyruntime {

class DeviceMemory::MappedSlab final : public Arena {
 public:
  explicit MappedSlab(const SlabInfo& facts)
      : Arena(facts.id, Descriptor(), facts.size, static_cast<int>(facts.device)) {}

  std::unique_ptr<cuda::Mapping> mapping;  // another's is mapped when it is first read
  // Of one of our own.
  FreeList free;
  bool is_announced = false;  // the server has been sent its descriptor
  bool was_used = true;       // since the last trim
};

// A block of one of our slabs, or a loan.
class DeviceMemory::Holding final : public Block {
 public:
  Holding(DeviceMemory& owner, MappedSlab& whole, Extent part, LoanId loan_id, Sharing how)
      : Block(whole.data() + part.offset, part.size, &whole),
        memory(owner),
        slab(whole),
        extent(part),
        loan(loan_id),
        sharing(how) {}

  DeviceMemory& memory;
  MappedSlab& slab;
  Extent extent;
  LoanId loan;  // zero for a block of our own
  Sharing sharing;
  bool is_shown = false;  // the model can reach it
  bool is_handed_over = false;

  cuda::Address address() const { return slab.mapping->address() + extent.offset; }

 private:
  void destroy() noexcept override {
    if (slab.mapping && sharing == Sharing::exclusive) memory.exclusive_.erase(address());
    if (!is_handed_over) {
      memory.cooling_.push_back({&slab, extent, loan});
      memory.is_settled_ = false;
    }
    delete this;
  }
};

// The model's one reference to a holding, which all its views share.
class DeviceMemory::Shown final : public cuda::Buffer {
 public:
  explicit Shown(BufferRef buffer_ref)
      : Buffer(buffer_ref.device(), holding_of(buffer_ref).address(), buffer_ref.size()),
        buffer_ref_(std::move(buffer_ref)) {
    Holding& holding = holding_of(buffer_ref_);
    holding.is_shown = true;
    holding.memory.is_settled_ = false;
    if (holding.sharing == Sharing::exclusive) holding.memory.exclusive_[address_] = &holding;
  }
  ~Shown() override { holding_of(buffer_ref_).is_shown = false; }

 private:
  BufferRef buffer_ref_;
};

// In a worker, every lease on a GPU is a Holding's.
inline DeviceMemory::Holding& DeviceMemory::holding_of(const BufferRef& buffer_ref) {
  return *static_cast<Holding*>(buffer_ref.block());
}

}  // namespace pyruntime
