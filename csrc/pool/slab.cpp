#include "pool/slab.h"

namespace pyruntime {
namespace {

std::size_t checked_size(const SlabInfo& info, const WorkerArena& creator) {
  const bool is_possible =
      maker_of(info.id) == creator.id() && info.device >= 0 &&
      std::cmp_less(info.device, creator.pool_state().leased_on_device.size()) && info.size != 0 &&
      info.size <= creator.usage_table().of_device(static_cast<int>(info.device)).limit();
  if (!is_possible) throw Error(Code::internal, "it handed over GPU memory outside the pool");
  return info.size;
}

}  // namespace

Slab::Slab(const SlabInfo& info, Descriptor file, std::shared_ptr<WorkerArena> creator,
           OnFree on_free)
    : Arena(info.id, std::move(file), checked_size(info, *creator), static_cast<int>(info.device)),
      creator_(std::move(creator)),
      on_free_(std::move(on_free)) {}

Slab::~Slab() {
  ++creator_->pool_state().slabs_gone;
  if (!on_free_)
    usage_table().set(creator_->account(), usage_table().bytes_of(creator_->account()) - size());
}

BufferRef Slab::adopt(Extent extent) {
  record_lease(leased_, *this, extent, device_block);
  std::size_t& leased_bytes = creator_->pool_state().leased_on_device[device()];
  return BufferRef(*new LeasedBlock<Slab>(*this, extent, leased_bytes));
}

void Slab::orphan() {
  on_free_ = nullptr;
  usage_table().set(creator_->account(), usage_table().bytes_of(creator_->account()) + size());
}

}  // namespace pyruntime
