#include "ipc/link_set.h"

#include <algorithm>

namespace pyruntime {

LinkSet::LinkSet(Core& core, Pool& pool)
    : core_(core), pool_(pool), epoll_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")) {}

std::shared_ptr<WorkerLink> LinkSet::open() {
  auto link = std::make_shared<WorkerLink>(core_, pool_, *this);
  // Edge-triggered, so each ring is reported once and the doorbell never has to be reset.
  epoll_event watch{.events = EPOLLIN | EPOLLET, .data = {.ptr = link.get()}};
  checked(epoll_ctl(fd(), EPOLL_CTL_ADD, link->server_doorbell_.fd(), &watch), "epoll_ctl");
  rings_.resize(links_.size() + 1);
  return links_.emplace_back(std::move(link));
}

void LinkSet::close(WorkerLink& link, const std::string& cause) {
  const auto found = std::ranges::find(links_, &link, &std::shared_ptr<WorkerLink>::get);
  if (found == links_.end()) return;
  const std::shared_ptr<WorkerLink> last = std::move(*found);
  links_.erase(found);
  // Closing our descriptor would not do, since the worker's children may still have theirs.
  epoll_ctl(fd(), EPOLL_CTL_DEL, link.server_doorbell_.fd(), nullptr);
  link.close(cause);
  if (link.batches() != 0) remove_busy(link);
  if (awaited_ == &link) awaited_ = nullptr;
  std::erase(unflushed_, &link);
  link.is_flush_due_ = true;  // for good, so that it is never listed again
}

void LinkSet::receive() {
  const int count = epoll_wait(fd(), rings_.data(), static_cast<int>(rings_.size()), 0);
  for (int i = 0; i < count; ++i) static_cast<WorkerLink*>(rings_[i].data.ptr)->receive();
}

void LinkSet::flush(WorkerLink* awaited) {
  if (awaited_ != nullptr && awaited_ != awaited) awaited_->set_awaited(false);
  awaited_ = awaited;
  if (awaited != nullptr) awaited->set_awaited(true);

  // Any worker may have mapped a GPU slab that has gone.
  const std::uint64_t destroyed_slabs = pool_.pool_state().destroyed_slabs;
  if (std::exchange(destroyed_slabs_, destroyed_slabs) != destroyed_slabs) {
    for (const auto& link : links_) link->detach_slabs();
  }
  // In the order in which they got work, and by index, as a flush may add to the list.
  for (std::size_t i = 0; i < unflushed_.size(); ++i) {  // NOLINT(modernize-loop-convert)
    WorkerLink* const link = unflushed_[i];
    link->is_flush_due_ = false;
    link->flush(link == awaited);
  }
  unflushed_.clear();
}

void LinkSet::trim() {
  for (const auto& link : links_) link->trim();
}

void LinkSet::flush_later(WorkerLink& link) {
  if (!std::exchange(link.is_flush_due_, true)) unflushed_.push_back(&link);
}

void LinkSet::add_busy(WorkerLink& link) {
  link.busy_index_ = busy_.size();
  busy_.push_back(&link);
}

void LinkSet::remove_busy(WorkerLink& link) {
  busy_.back()->busy_index_ = link.busy_index_;
  busy_[link.busy_index_] = busy_.back();
  busy_.pop_back();
}

}  // namespace pyruntime
