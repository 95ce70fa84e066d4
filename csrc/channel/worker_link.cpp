#include "channel/worker_link.h"

#include <unistd.h>

#include <algorithm>

#include "channel/arena_socket.h"

namespace pyruntime {
namespace {

// A worker on the server's core may keep the server from it for as long as its job takes.
constexpr Duration longest_job_for_handoff = std::chrono::microseconds(500);

}  // namespace

// Posting alone does not wake the worker: it reads the message before its next job.
void WorkerLink::post(ToWorker kind, auto... parts) {
  outbox_.post([&] {
    outbox_.put(kind);
    (outbox_.put(parts), ...);
  });
}

void WorkerLink::guard(auto action) {
  if (!is_heard_) return;
  try {
    action();
  } catch (const Error& error) {
    is_heard_ = false;
    if (on_corrupt_) on_corrupt_(error.status().message);
  }
}

WorkerLink::WorkerLink(Pool& pool, const Doorbell& server_doorbell)
    : pool_(pool),
      memory_("pyruntime-channel", sizeof(ChannelPage)),
      outbox_(page().to_worker),
      inbox_(page().to_server),
      doorbell_(Doorbell::Kind::slept_on),
      arena_(pool.add_worker_arena()),
      worker_fds_(worker_fd_count) {
  std::tie(arena_socket_, worker_fds_[arena_socket_fd]) = make_arena_socket();
  worker_fds_[channel_fd] = memory_.file().duplicate();
  worker_fds_[ledger_fd] = pool.ledger().file().duplicate();
  worker_fds_[arena_fd] = arena_->file().duplicate();
  worker_fds_[worker_doorbell_fd] = doorbell_.file().duplicate();
  worker_fds_[server_doorbell_fd] = server_doorbell.file().duplicate();
  page().arena = arena_->id();
  page().account = arena_->account();
  page().server_thread = gettid();
  attached_.emplace(arena_->id(), arena_);
  arena_->set_owner([this](Extent extent) { post(ToWorker::free, extent); });
}

WorkerLink::~WorkerLink() {
  if (arena_) arena_->orphan();
}

void WorkerLink::serve(std::shared_ptr<Scheduler> scheduler, pid_t pid, OnCorrupt on_corrupt) {
  invariant(arena_ != nullptr && scheduler_ == nullptr);
  scheduler_ = std::move(scheduler);
  pid_ = pid;
  on_corrupt_ = std::move(on_corrupt);
  scheduler_->add_worker(*this);
}

void WorkerLink::stop() {
  post(ToWorker::stop);
  must_wake_ = true;
}

void WorkerLink::close(const std::string& cause) {
  page().server_handoff.recover();
  on_corrupt_ = nullptr;
  if (scheduler_) {
    guard([&] { read_messages(); });
    std::exchange(scheduler_, nullptr)->on_worker_lost(*this, cause);
  }
  is_heard_ = false;
  worker_fds_.clear();
  handed_over_.clear();
  loans_.clear();
  if (arena_) std::exchange(arena_, nullptr)->orphan();
}

void WorkerLink::trim() {
  if (!scheduler_) return;
  std::erase_if(attached_, [&](const auto& entry) {
    if (!entry.second.expired()) return false;
    post(ToWorker::detach, entry.first);
    return true;
  });
  // A worker that is running a job has its turn after it.
  const bool holds_memory = pool_.ledger().balance(arena_->account()) != 0 || !loans_.empty();
  if (holds_memory) post(ToWorker::trim);
  must_wake_ = !outbox_.empty();
}

void WorkerLink::offer(JobId job, std::span<Call* const> calls) {
  // Only a corrupt page has no free slot. Its job is then lost with the worker.
  std::size_t slot = 0;
  while (slot + 1 < page().slots.size() && page().slots[slot] != 0) ++slot;
  page().slots[slot] = job;

  const LoanId first_loan = next_loan_;
  outbox_.post([&] {
    outbox_.put(ToWorker::job);
    outbox_.put(job);
    outbox_.put(slot);
    outbox_.put(calls.size());
    for (const Call* call : calls) {
      put_request(outbox_, call->request, [this](const Lease& bytes) { put_bytes(bytes); });
    }
  });
  offers_.push_back({job, slot, first_loan, next_loan_});
  must_wake_ = true;
}

bool WorkerLink::revoke(JobId job) {
  const Offer offer = offers_.back();
  invariant(offer.job == job);
  if (!page().take_job(offer.slot, job)) return false;
  for (LoanId loan = offer.first_loan; loan != offer.end_loan; ++loan) loans_.erase(loan);
  offers_.pop_back();
  return true;
}

bool WorkerLink::attach(const Arena& arena) {
  if (attached_.contains(arena.id())) return true;
  if (!send_arena(arena_socket_, arena)) return false;
  attached_.emplace(arena.id(), arena.weak_from_this());
  return true;
}

void WorkerLink::put_bytes(const Lease& bytes) {
  if (bytes.size() >= smallest_pooled_tensor) {
    const bool is_pooled = bytes.arena() != nullptr;
    const bool is_exclusive = !is_pooled || bytes.is_exclusive();
    Lease loan = is_pooled ? bytes.share() : pool_.allocate(bytes.size());
    if (loan.arena() != nullptr && attach(*loan.arena())) {
      if (!is_pooled) {
        std::memcpy(loan.data(), bytes.data(), bytes.size());
        scheduler_->statistics().copied_bytes += bytes.size();
      }
      outbox_.put(Placement::loan);
      outbox_.put(next_loan_);
      outbox_.put(loan.arena()->id());
      outbox_.put(Extent{loan.arena()->offset_of(loan.data()), loan.size()});
      outbox_.put_flag(is_exclusive);
      loans_.emplace(next_loan_++, std::move(loan));
      return;
    }
  }
  outbox_.put(Placement::here);
  outbox_.put_text(bytes.view());
}

Lease WorkerLink::take_bytes(Message& message) {
  const auto placement = message.take<Placement>();
  if (placement == Placement::here) return pool_.copy(message.take_text());

  const Lease* whole = nullptr;
  if (placement == Placement::loan) {
    const auto loan = loans_.find(message.take<LoanId>());
    Message::expect(loan != loans_.end());
    whole = &loan->second;
  } else {
    Message::expect(placement == Placement::handover);
    const auto block = message.take<Extent>();
    Lease& adopted = handed_over_[block.offset];
    if (adopted.size() == 0) adopted = arena_->adopt(block);
    whole = &adopted;
  }
  const auto part = message.take<Extent>();
  Message::expect(part.offset <= whole->size() && part.size <= whole->size() - part.offset);
  return whole->slice(part.offset, part.size);
}

void WorkerLink::receive() {
  if (!scheduler_ || !page().server_was_rung) return;
  page().server_was_rung = false;
  page().server_handoff.restore();
  guard([&] {
    read_messages();
    Sleep blocked = Sleep::until_room;
    if (page().worker_sleep.compare_exchange_strong(blocked, Sleep::awake)) doorbell_.ring();
  });
}

void WorkerLink::read_messages() {
  inbox_.pull();
  while (auto message = inbox_.next()) {
    const auto kind = message->take<ToServer>();
    Message::expect(kind == ToServer::result || kind == ToServer::repay);
    if (kind == ToServer::result) on_result(*message);
    on_repay(*message);
  }
}

void WorkerLink::on_result(Message& message) {
  JobResult result{.job = message.take<JobId>()};
  for (std::size_t left = message.take_count(); left != 0; --left) {
    result.responses.push_back(
        take_response(message, [this](Message& in) { return take_bytes(in); }));
  }
  handed_over_.clear();
  result.started = message.take<Instant>();
  result.timing = message.take<Timing>();
  last_job_ = result.timing.compute_infer;
  result.copied_bytes = message.take<std::uint64_t>();
  scheduler_->on_result(*this, std::move(result));
  offers_.pop_front();
}

void WorkerLink::on_repay(Message& message) {
  for (std::size_t left = message.take_count(); left != 0; --left) {
    Message::expect(loans_.erase(message.take<LoanId>()) == 1);
  }
}

void WorkerLink::flush(bool is_idle) {
  if (offers_.empty()) {
    is_idle = false;
  } else if (page().server_is_idle != is_idle) {
    page().server_is_idle = is_idle;
  }
  if (outbox_.empty()) return;
  guard([&] {
    outbox_.push();
    if (!outbox_.empty()) {
      page().server_needs_room = true;
      outbox_.push();
      must_wake_ = true;
    }
    Sleep idle = Sleep::until_message;
    if (must_wake_ && page().worker_sleep.compare_exchange_strong(idle, Sleep::awake)) {
      if (is_idle && last_job_ < longest_job_for_handoff) page().worker_handoff.pull(pid_);
      doorbell_.ring();
    }
    must_wake_ = must_wake_ && !outbox_.empty();
  });
}

}  // namespace pyruntime
