#include "ipc/worker_link.h"

#include <unistd.h>

#include <algorithm>

#include "core/trace.h"
#include "ipc/link_set.h"
#include "ipc/protocol.h"

namespace pyruntime {
namespace {

// A worker that runs on the server's core may delay the server for as long as its batch takes.
constexpr Duration longest_batch_for_handoff = std::chrono::microseconds(500);
// The server reads no socket while it follows a batch.
constexpr Duration longest_batch_to_follow = std::chrono::microseconds(100);

// A worker's times only feed statistics, so it is enough to keep bad values from overflowing sums.
Instant take_instant(Message& message) {
  return std::clamp(message.take<Instant>(), Instant{}, Instant{std::chrono::years(50)});
}

Timing take_timing(Message& message) {
  auto timing = message.take<Timing>();
  for (Duration* part :
       {&timing.queue, &timing.compute_input, &timing.compute_infer, &timing.compute_output}) {
    *part = std::clamp<Duration>(*part, {}, std::chrono::days(100));
  }
  return timing;
}

}  // namespace

void WorkerLink::guard(auto action) {
  if (!is_trusted_) return;
  try {
    action();
  } catch (const Error& error) {
    is_trusted_ = false;
    if (on_corrupt_) on_corrupt_(error.status().message);
  }
}

WorkerLink::WorkerLink(Core& core, Pool& pool, LinkSet& links)
    : links_(links),
      memory_("pyruntime-channel", sizeof(ChannelPage)),
      outbox_(page().to_worker, [this] { links_.flush_later(*this); }),
      inbox_(page().to_server),
      doorbell_(Doorbell::Kind::slept_on),
      server_doorbell_(Doorbell::Kind::polled),
      worker_fds_(worker_fd_count),
      buffers_(pool, outbox_, open_arena_socket()),
      put_bytes_([this](const BufferRef& bytes) {
        scheduler_->statistics().copied_bytes += buffers_.put_bytes(bytes);
      }),
      take_bytes_([this](Message& message) { return buffers_.take_bytes(message); }),
      model_calls_(
          core, [this](ModelCallId id, const Response& response) { send_response(id, response); }),
      core_claim_(links.core_demand_) {
  worker_fds_[channel_fd] = memory_.file().duplicate();
  worker_fds_[usage_table_fd] = pool.usage_table().file().duplicate();
  worker_fds_[arena_fd] = buffers_.arena().file().duplicate();
  worker_fds_[worker_doorbell_fd] = doorbell_.file().duplicate();
  worker_fds_[server_doorbell_fd] = server_doorbell_.file().duplicate();
  page().arena = buffers_.arena().id();
  page().account = buffers_.arena().account();
  page().server_thread = gettid();
}

Descriptor WorkerLink::open_arena_socket() {
  auto [ours, theirs] = make_arena_socket();
  worker_fds_[arena_socket_fd] = std::move(theirs);
  return std::move(ours);
}

void WorkerLink::serve(std::shared_ptr<Scheduler> scheduler, pid_t pid, OnCorrupt on_corrupt) {
  invariant(is_trusted_ && scheduler_ == nullptr);
  scheduler_ = std::move(scheduler);
  pid_ = pid;
  on_corrupt_ = std::move(on_corrupt);
  scheduler_->add_worker(*this);
  receive();
}

void WorkerLink::close(const std::string& cause) {
  page().server_handoff.recover();
  on_corrupt_ = nullptr;
  if (scheduler_) {
    guard([&] { read_messages(); });
    model_calls_.close();
    std::exchange(scheduler_, nullptr)->on_worker_lost(*this, cause);
  }
  core_claim_.set_idle();
  is_trusted_ = false;
  worker_fds_.clear();
  buffers_.close();
}

void WorkerLink::trim() {
  if (!scheduler_) return;
  buffers_.trim();
  if (trims_until_idle_ == 1) outbox_.post_values(ToWorker::trim_heap);
  if (trims_until_idle_ != 0) --trims_until_idle_;
  must_wake_ = !outbox_.empty();
}

void WorkerLink::offer(BatchId batch, std::span<Call* const> calls) {
  // Only a corrupt page has no free slot. Its batch is then lost with the worker.
  std::size_t slot = 0;
  while (slot + 1 < page().slots.size() && page().slots[slot] != 0) ++slot;
  page().slots[slot] = batch;

  const BufferHandle first_handle = buffers_.next_handle();
  outbox_.post([&] {
    outbox_.put(ToWorker::batch, batch, slot, scheduler_->signature().is_decoupled, calls.size());
    for (const Call* call : calls) {
      outbox_.put(call->id, call->request.trace ? call->request.trace->context(call->id) : "");
      put_request(outbox_, call->request, put_bytes_);
    }
  });
  if (offers_.empty()) links_.add_busy(*this);
  offers_.push_back({batch, slot, first_handle, buffers_.next_handle()});
  core_claim_.set_busy(last_batch_time_);
  must_wake_ = true;
}

bool WorkerLink::revoke(BatchId batch) {
  const Offer offer = offers_.back();
  invariant(offer.batch == batch);
  if (!page().take_batch(offer.slot, batch)) return false;
  buffers_.withdraw(offer.first_handle, offer.end_handle);
  offers_.pop_back();
  if (offers_.empty()) on_idle();
  return true;
}

void WorkerLink::on_idle() {
  links_.remove_busy(*this);
  core_claim_.set_idle();
}

void WorkerLink::send_response(ModelCallId id, const Response& response) {
  outbox_.post([&] {
    outbox_.put(ToWorker::response, id);
    put_response(outbox_, response, put_bytes_);
  });
  if (!offers_.empty()) core_claim_.set_busy(last_batch_time_);
  must_wake_ = true;
}

void WorkerLink::receive() {
  if (!scheduler_ || !page().server_was_rung) return;
  page().server_was_rung = false;
  page().server_handoff.restore();
  guard([&] {
    read_messages();
    if (page().worker_needs_room && page().worker_needs_room.exchange(false)) wake(false);
  });
  if (!outbox_.empty()) links_.flush_later(*this);  // it may have rung because it has made room
}

void WorkerLink::read_messages() {
  inbox_.pull();
  while (auto message = inbox_.next()) {
    handle(*message);
    buffers_.end_message();
    scheduler_->statistics().copied_bytes += message->take<std::uint64_t>();
    buffers_.on_released_handles(*message);
  }
}

void WorkerLink::handle(Message& message) {
  switch (message.take<ToServer>()) {
    case ToServer::result:
      return on_result(message);
    case ToServer::response:
      return on_response(message);
    case ToServer::call:
      if (const auto call = model_calls_.start(message, take_bytes_)) {
        scheduler_->on_wait(*this, *call);
        core_claim_.set_idle();  // its core is free for the model that it waits for
      }
      return;
    case ToServer::cancel:
      return model_calls_.cancel(message.take<ModelCallId>());
    case ToServer::read: {
      const auto id = message.take<ModelCallId>();
      return model_calls_.on_read(id, message.take<std::size_t>());
    }
    case ToServer::dropped_slabs:
      return buffers_.on_dropped_slabs(message);
    case ToServer::release:
      return;
  }
  Message::expect(false);
}

void WorkerLink::on_result(Message& message) {
  BatchResult result{.batch = message.take<BatchId>()};
  for (std::size_t left = message.take_count(); left != 0; --left) {
    std::optional<Response>& response = result.responses.emplace_back();
    if (message.take<bool>()) response = take_response(message, take_bytes_);
  }
  for (std::size_t left = message.take_count(); left != 0; --left) {
    result.rescheduled.push_back(message.take<CallId>());
  }
  result.started = take_instant(message);
  result.timing = take_timing(message);
  last_batch_time_ = result.timing.compute_infer;
  trims_until_idle_ = 2;
  scheduler_->on_result(*this, std::move(result));
  offers_.pop_front();
  if (offers_.empty()) on_idle();
}

void WorkerLink::on_response(Message& message) {
  const auto call = message.take<CallId>();
  Response response = take_response(message, take_bytes_);
  const auto started = take_instant(message);
  trims_until_idle_ = 2;
  response.timing = take_timing(message);
  scheduler_->on_response(*this, call, started, std::move(response));
}

void WorkerLink::flush(bool is_awaited) {
  send(is_awaited && last_batch_time_ < longest_batch_for_handoff);
}

bool WorkerLink::is_worth_following() const {
  return must_wake_ && last_batch_time_ < longest_batch_to_follow && page().worker_is_asleep &&
         page().sleeper_is_main_thread;
}

void WorkerLink::follow(Instant limit) {
  set_awaited(false);
  page().server_was_rung = true;  // so that the worker need not ring
  send(true);
  if (!outbox_.empty()) return;  // the worker cannot start before we send the rest
  guard([&] {
    // The worker may have taken this core by itself, or be on another.
    while (!inbox_.has_unread()) {
      sched_yield();
      if (std::chrono::steady_clock::now() >= limit) break;
    }
  });
}

void WorkerLink::send(bool cpu_handoff) {
  if (outbox_.empty()) return;
  if (reports_core_demand_)
    page().core_report.store(core_claim_.report(), std::memory_order_relaxed);
  guard([&] {
    outbox_.push();
    if (!outbox_.empty()) {
      page().server_needs_room = true;
      outbox_.push();
      must_wake_ = true;
    }
    if (must_wake_) wake(cpu_handoff);
    must_wake_ = must_wake_ && !outbox_.empty();
  });
}

void WorkerLink::wake(bool cpu_handoff) {
  if (!page().worker_is_asleep.exchange(false)) return;
  if (cpu_handoff && page().sleeper_is_main_thread) page().worker_handoff.pull_to_this_core(pid_);
  doorbell_.ring();
}

}  // namespace pyruntime
