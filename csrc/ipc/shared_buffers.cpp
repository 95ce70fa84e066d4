#include "ipc/shared_buffers.h"

namespace pyruntime {
namespace {

BufferRef part_of(const BufferRef& whole, Extent part) {
  Message::expect(part.offset <= whole.size() && part.size <= whole.size() - part.offset);
  return whole.slice(part.offset, part.size);
}

std::vector<UsageTable> device_usage_tables(const Pool& pool) {
  std::vector<UsageTable> usage_tables;
  while (usage_tables.size() < pool.pool_state().leased_on_device.size()) {
    usage_tables.push_back(pool.usage_table().of_device(static_cast<int>(usage_tables.size())));
  }
  return usage_tables;
}

}  // namespace

SharedBuffers::SharedBuffers(Pool& pool, Outbox& outbox, Descriptor arena_socket)
    : pool_(pool),
      outbox_(outbox),
      arena_socket_(std::move(arena_socket)),
      arena_(pool.add_worker_arena()) {
  attached_.emplace(arena_->id(), arena_);
  arena_->set_owner(
      {[this](Extent extent) { outbox_.post_values(ToWorker::free, extent); },
       [this](BufferHandle id) { outbox_.post_values(ToWorker::return_borrowed, id); }});
}

void SharedBuffers::close() {
  if (!arena_) return;
  for (UsageTable& usage_table : device_usage_tables(pool_)) usage_table.set(arena_->account(), 0);
  pool_.usage_table().of_pinned().set(arena_->account(), 0);
  for (const auto& [id, slab] : slabs_) slab->orphan();
  std::exchange(arena_, nullptr)->orphan();
  handed_over_.clear();
  by_handle_.clear();
  slabs_.clear();
  slab_files_.clear();
  arena_socket_ = {};  // a descriptor that waits in it would keep a slab's memory
}

bool SharedBuffers::detach() {
  return 0 != std::erase_if(attached_, [&](const auto& entry) {
           if (!entry.second.expired()) return false;
           outbox_.post_values(ToWorker::detach, entry.first);
           return true;
         });
}

void SharedBuffers::trim() {
  detach();
  bool holds_memory = pool_.usage_table().bytes_of(arena_->account()) != 0 || !by_handle_.empty();
  for (const UsageTable& usage_table : device_usage_tables(pool_)) {
    holds_memory = holds_memory || usage_table.bytes_of(arena_->account()) != 0;
  }
  if (holds_memory) outbox_.post_values(ToWorker::trim);
}

bool SharedBuffers::attach(const Arena& arena) {
  if (attached_.contains(arena.id())) return true;
  if (!send_arena(arena_socket_, arena.id(), arena.file())) return false;
  attached_.emplace(arena.id(), arena.weak_from_this());
  return true;
}

void SharedBuffers::put_device_bytes(const BufferRef& bytes) {
  const Arena& slab = *bytes.arena();
  // If the descriptor cannot be sent, the worker fails the request.
  if (creator_of(slab.id()) != arena_->id()) attach(slab);
  outbox_.put(BytesLocation::device_handle, next_handle_);
  outbox_.put(SlabInfo{slab.id(), slab.size(), slab.device()});
  outbox_.put(Extent{slab.offset_of(bytes.data()), bytes.size()});
  outbox_.put(bytes.is_exclusive() ? Sharing::exclusive : Sharing::shared);
  by_handle_.emplace(next_handle_++, bytes.share());
}

std::size_t SharedBuffers::put_bytes(const BufferRef& bytes) {
  if (bytes.is_on_device()) {
    put_device_bytes(bytes);
    return 0;
  }
  if (bytes.size() >= smallest_pooled_tensor) {
    const bool is_pooled = bytes.arena() != nullptr;
    Sharing sharing = !is_pooled || bytes.is_exclusive() ? Sharing::exclusive : Sharing::shared;
    if (bytes.is_borrowed()) sharing = Sharing::borrowed;
    BufferRef pooled = is_pooled ? bytes.share() : pool_.allocate(bytes.size());
    if (pooled.arena() != nullptr && attach(*pooled.arena())) {
      if (!is_pooled) std::memcpy(pooled.data(), bytes.data(), bytes.size());
      outbox_.put(BytesLocation::handle, next_handle_, pooled.arena()->id());
      outbox_.put(Extent{pooled.arena()->offset_of(pooled.data()), pooled.size()}, sharing);
      by_handle_.emplace(next_handle_++, std::move(pooled));
      return is_pooled ? 0 : bytes.size();
    }
  }
  outbox_.put(BytesLocation::in_message, bytes.view());
  return 0;
}

const BufferRef& SharedBuffers::buffer_of(BufferHandle id) const {
  const auto found = by_handle_.find(id);
  Message::expect(found != by_handle_.end());
  return found->second;
}

BufferRef SharedBuffers::take_bytes(Message& message) {
  const auto location = message.take<BytesLocation>();
  if (location == BytesLocation::in_message) return pool_.copy(message.take_text());
  if (location == BytesLocation::handle) {
    const BufferRef& whole = buffer_of(message.take<BufferHandle>());
    return part_of(whole, message.take<Extent>());
  }
  if (location == BytesLocation::borrowed) {
    const auto id = message.take<BufferHandle>();
    const auto ours = message.take<BufferHandle>();
    const auto part = message.take<Extent>();
    Message::expect(ours == 0 || !buffer_of(ours).is_on_device());
    return ours == 0 ? arena_->borrow(id, part)
                     : arena_->borrow(id, part_of(buffer_of(ours), part));
  }
  Message::expect(location == BytesLocation::handover ||
                  location == BytesLocation::device_handover);
  Slab* home = location == BytesLocation::handover ? nullptr : &slab(message.take<SlabInfo>());
  const auto block = message.take<Extent>();
  BufferRef& adopted = handed_over_[{home ? home->id() : arena_->id(), block.offset}];
  if (adopted.size() == 0) adopted = home ? home->adopt(block) : arena_->adopt(block);
  return part_of(adopted, message.take<Extent>());
}

void SharedBuffers::receive_slabs() {
  while (auto sent = receive_arena(arena_socket_)) {
    slab_files_[sent->first] = std::move(sent->second);
  }
}

Slab& SharedBuffers::slab(const SlabInfo& info) {
  if (const auto known = slabs_.find(info.id); known != slabs_.end()) return *known->second;
  receive_slabs();
  auto file = slab_files_.extract(info.id);
  Message::expect(!file.empty());
  auto made = std::make_shared<Slab>(info, std::move(file.mapped()), arena_,
                                     [this, id = info.id](Extent extent) {
                                       outbox_.post_values(ToWorker::free_on_device, id, extent);
                                     });
  return *(slabs_[info.id] = std::move(made));
}

void SharedBuffers::on_dropped_slabs(Message& message) {
  receive_slabs();
  for (std::size_t left = message.take_count(); left != 0; --left) {
    const auto id = message.take<ArenaId>();
    slab_files_.erase(id);
    if (const auto known = slabs_.find(id); known != slabs_.end()) {
      Message::expect(known->second.use_count() == 1);  // a block in use would hold a reference
      slabs_.erase(known);
    }
  }
}

void SharedBuffers::on_released_handles(Message& message) {
  for (std::size_t left = message.take_count(); left != 0; --left) {
    Message::expect(by_handle_.erase(message.take<BufferHandle>()) == 1);
  }
}

}  // namespace pyruntime
