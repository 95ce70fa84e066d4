#include "channel/server_link.h"

#include <cerrno>

namespace pyruntime {

ServerLink::ServerLink(const std::vector<int>& fds, bool writes_inputs)
    : channel_(Descriptor(fds.at(channel_fd)), Access::read_write),
      inbox_(page().to_worker),
      outbox_(page().to_server),
      doorbell_(Descriptor(fds.at(worker_doorbell_fd))),
      server_doorbell_(Descriptor(fds.at(server_doorbell_fd))),
      memory_(page().arena, page().account, Descriptor(fds.at(arena_fd)),
              Descriptor(fds.at(ledger_fd)), Descriptor(fds.at(arena_socket_fd)), writes_inputs) {}

void ServerLink::ring_server() {
  if (!page().server_was_rung.exchange(true)) server_doorbell_.ring();
}

ServerLink::Event ServerLink::poll() {
  for (;;) {
    // A result leaves whole before the next job starts, which might crash or take long.
    if (!outbox_.empty()) {
      if (page().server_is_idle.exchange(false)) page().server_handoff.pull(page().server_thread);
      outbox_.push();
      ring_server();
      if (!outbox_.empty()) return Event::none;
    }
    if (auto message = inbox_.next()) {
      if (const Event event = handle(*message); event != Event::none) return event;
    } else if (!inbox_.pull()) {
      return Event::none;
    } else if (page().server_needs_room && page().server_needs_room.exchange(false)) {
      ring_server();
    }
  }
}

void ServerLink::sleep() {
  const bool is_sending = !outbox_.empty();
  page().worker_sleep = is_sending ? Sleep::until_room : Sleep::until_message;
  const bool has_work = is_sending ? outbox_.has_room() : inbox_.has_news();
  const bool was_rung = !has_work && doorbell_.answer();
  // The server may have begun to wake us. Its ring tells us that the handoff is whole.
  if (page().worker_sleep.exchange(Sleep::awake) == Sleep::awake && !was_rung) {
    while (!doorbell_.answer() && errno == EINTR) {
    }
  }
  page().worker_handoff.restore();
}

ServerLink::Event ServerLink::handle(Message& message) {
  switch (message.take<ToWorker>()) {
    case ToWorker::job:
      return claim(message) ? Event::job : Event::none;
    case ToWorker::stop:
      return Event::stop;
    case ToWorker::free:
      memory_.on_free(message.take<Extent>());
      break;
    case ToWorker::detach:
      memory_.detach(message.take<ArenaId>());
      break;
    case ToWorker::trim:
      memory_.trim();
      if (!memory_.owes_repayments()) break;
      outbox_.post([&] {
        outbox_.put(ToServer::repay);
        memory_.put_repayments(outbox_);
      });
      break;
  }
  return Event::none;
}

bool ServerLink::claim(Message& message) {
  job_ = message.take<JobId>();
  if (!page().take_job(message.take<std::size_t>(), job_)) return false;
  started_ = now();
  for (std::size_t left = message.take_count(); left != 0; --left) {
    requests_.push_back(take_request(message, [&](Message& in) { return memory_.take_bytes(in); }));
  }
  responses_.resize(requests_.size());
  return true;
}

void ServerLink::finish_job() {
  requests_.clear();
  outbox_.post([&] {
    outbox_.put(ToServer::result);
    outbox_.put(job_);
    outbox_.put(responses_.size());
    for (const Response& response : responses_) {
      put_response(outbox_, response,
                   [&](const Lease& bytes) { memory_.put_bytes(outbox_, bytes); });
    }
    responses_.clear();
    outbox_.put(started_);
    outbox_.put(Timing{.compute_input = compute_began_ - started_,
                       .compute_infer = compute_ended_ - compute_began_,
                       .compute_output = now() - compute_ended_});
    outbox_.put<std::uint64_t>(memory_.take_copied_bytes());
    memory_.put_repayments(outbox_);
  });
}

}  // namespace pyruntime
