#include "ipc/server_link.h"

#include <malloc.h>

#include <cerrno>

namespace pyruntime {

ServerLink::ServerLink(const std::vector<int>& fds, bool writes_inputs, DeviceMemory& devices)
    : channel_(Descriptor(fds.at(channel_fd)), Access::read_write),
      inbox_(page().to_worker),
      outbox_(page().to_server),
      doorbell_(Descriptor(fds.at(worker_doorbell_fd))),
      server_doorbell_(Descriptor(fds.at(server_doorbell_fd))),
      memory_(page().arena, page().account, Descriptor(fds.at(arena_fd)),
              Descriptor(fds.at(usage_table_fd)), Descriptor(fds.at(arena_socket_fd)),
              writes_inputs, devices) {}

void ServerLink::post(ToServer kind, auto write) {
  outbox_.post([&] {
    outbox_.put(kind);
    write();
    if (!memory_.devices().is_synchronized()) memory_.devices().synchronize();
    outbox_.put<std::uint64_t>(memory_.take_copied_bytes());
    memory_.put_released_handles(outbox_);
  });
}

void ServerLink::push() {
  if (outbox_.empty() || !outbox_.has_room()) return;
  outbox_.push();
  ring_server();
}

void ServerLink::pump() {
  if (inbox_.pull()) {
    if (page().server_needs_room && page().server_needs_room.exchange(false)) ring_server();
    while (auto message = inbox_.next()) handle(*message);
  }
  if (memory_.devices().has_dropped_slabs()) {
    post(ToServer::dropped_slabs, [&] { memory_.devices().put_dropped_slabs(outbox_); });
  }
  push();
  if (outbox_.empty()) return;
  page().worker_needs_room = true;
  push();
  ring_server();
}

ServerLink::SleepPlan ServerLink::prepare_sleep() {
  if (std::exchange(has_sleeper_, true)) {
    ++other_waiters_;
    return {.can_skip = ask_for_room(), .wakeups = wakeups_};
  }
  page().sleeper_is_main_thread = std::this_thread::get_id() == main_thread_;
  page().worker_is_asleep = true;
  return {.uses_doorbell = true, .can_skip = ask_for_room() || inbox_.has_unread()};
}

// Asks the server to wake us when the ring has room, and returns whether it has already. `pump` has
// asked too, but the server may have cleared that flag while we were awake, after a read whose room
// `pump` then filled again.
bool ServerLink::ask_for_room() {
  if (outbox_.empty()) return false;
  page().worker_needs_room = true;
  return outbox_.has_room();
}

void ServerLink::sleep(const SleepPlan& plan) {
  if (!plan.uses_doorbell) {
    if (!plan.can_skip) wakeups_.wait(plan.wakeups);
    return;
  }
  const bool was_rung = !plan.can_skip && doorbell_.answer();
  // If the server has begun to wake us, wait for its ring: only then is its CPU handoff complete.
  if (!page().worker_is_asleep.exchange(false) && !was_rung) {
    while (!doorbell_.answer() && errno == EINTR) {
    }
  }
  page().worker_handoff.restore();
}

void ServerLink::end_sleep(const SleepPlan& plan) {
  if (!plan.uses_doorbell) {
    --other_waiters_;
    return;
  }
  has_sleeper_ = false;
  ++wakeups_;
  if (other_waiters_ != 0) wakeups_.notify_all();
}

void ServerLink::handle(Message& message) {
  switch (message.take<ToWorker>()) {
    case ToWorker::batch:
      offers_.emplace_back(message.take_rest());
      break;
    case ToWorker::stop:
      is_stopping_ = true;
      break;
    case ToWorker::cancel:
      if (const auto call = open_calls_.find(message.take<CallId>()); call != open_calls_.end()) {
        call->second.is_cancelled = true;
      }
      break;
    case ToWorker::credit:
      if (const auto call = open_calls_.find(message.take<CallId>()); call != open_calls_.end()) {
        call->second.uncredited -= message.take<std::size_t>();
      }
      break;
    case ToWorker::response: {
      const auto state = model_calls_.find(message.take<ModelCallId>());
      Response response = take_response(message, take_bytes_);
      if (state == model_calls_.end()) break;
      state->second.is_open = !response.is_final;
      state->second.waiting.push_back(std::move(response));
      if (std::exchange(state->second.is_watched, false)) ready_calls_.push_back(state->first);
      break;
    }
    case ToWorker::free:
      memory_.on_free(message.take<Extent>());
      break;
    case ToWorker::free_on_device: {
      const auto slab = message.take<ArenaId>();
      memory_.devices().on_free(slab, message.take<Extent>());
      break;
    }
    case ToWorker::return_borrowed:
      memory_.on_returned(message.take<BufferHandle>());
      break;
    case ToWorker::detach:
      memory_.detach(message.take<ArenaId>());
      break;
    case ToWorker::trim_heap:
      malloc_trim(0);
      break;
    case ToWorker::trim:
      memory_.trim();
      if (memory_.has_released_handles()) post(ToServer::release, [] {});
      break;
  }
}

bool ServerLink::claim_batch() {
  // Send all of the previous result first, since the next batch might crash or take long.
  while (!offers_.empty() && is_flushed()) {
    const std::string offer = std::move(offers_.front());
    offers_.pop_front();
    Message message(offer);
    batch_id_ = message.take<BatchId>();
    if (!page().take_batch(message.take<std::size_t>(), batch_id_)) continue;
    started_ = now();
    is_decoupled_ = message.take<bool>();
    for (std::size_t left = message.take_count(); left != 0; --left) {
      batch_.push_back({message.take<CallId>(), message.take<std::string>(),
                        take_request(message, take_bytes_)});
      open_calls_[batch_.back().call].started = started_;
    }
    return true;
  }
  return false;
}

void ServerLink::finish_batch() {
  for (BatchItem& one : batch_) one.request.inputs.clear();
  memory_.detach_from_lenders();
  post(ToServer::result, [&] {
    outbox_.put(batch_id_, batch_.size());
    for (const BatchItem& one : batch_) {
      outbox_.put(one.has_response);
      if (!one.has_response) continue;
      put_response(outbox_, one.response, put_bytes_);
    }
    outbox_.put<std::size_t>(std::ranges::count_if(batch_, &BatchItem::is_rescheduled));
    for (const BatchItem& one : batch_) {
      if (one.is_rescheduled) outbox_.put(one.call);
    }
    batch_.clear();
    outbox_.put(started_);
    outbox_.put(Timing{.compute_input = compute_began_ - started_,
                       .compute_infer = compute_ended_ - compute_began_,
                       .compute_output = now() - compute_ended_});
  });
  // Threads of a decoupled model go on working, so its core is not free.
  if (page().server_is_idle.exchange(false) && open_calls_.empty()) {
    page().server_handoff.pull_to_this_core(page().server_thread);
    outbox_.push();
    ring_server();
  }
}

void ServerLink::send(CallId call, const Response& response) {
  const auto open = open_calls_.find(call);
  if (open == open_calls_.end() || (open->second.is_cancelled && !response.is_final)) return;
  if (response.is_final) memory_.detach_from_lenders();
  post(ToServer::response, [&] {
    outbox_.put(call);
    put_response(outbox_, response, put_bytes_);
    outbox_.put(open->second.started, Timing{.compute_infer = now() - open->second.started});
  });
  open->second.uncredited += stream_cost(response);
  if (response.is_final) open_calls_.erase(open);
}

ModelCallId ServerLink::call_model(const ModelCall& call) {
  model_calls_[++last_model_call_];
  post(ToServer::call, [&] {
    outbox_.put(last_model_call_, call.model, call.version, call.takes_stream, call.request.parent);
    outbox_.put(call.request.blocks_worker);
    std::size_t input = 0;
    put_request(outbox_, call.request, [&](const BufferRef& bytes) {
      if (!call.may_lend[input++] || !memory_.lend(outbox_, bytes))
        memory_.put_bytes(outbox_, bytes);
    });
  });
  return last_model_call_;
}

Response ServerLink::take_response_to(ModelCallId id) {
  ModelCallState& state = model_calls_.at(id);
  Response response = std::move(state.waiting.front());
  state.waiting.pop_front();
  state.read += response.weight();
  if (state.is_open && state.read >= max_unread_by_model / 8) {
    report_read(id, std::exchange(state.read, 0));
  }
  return response;
}

void ServerLink::report_read(ModelCallId id, std::size_t bytes) {
  post(ToServer::read, [&] { outbox_.put(id, bytes); });
  push();
}

void ServerLink::cancel_model_call(ModelCallId id) {
  post(ToServer::cancel, [&] { outbox_.put(id); });
}

}  // namespace pyruntime
