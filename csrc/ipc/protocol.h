// What the server and a worker share, and what they say to each other.
#pragma once

#include <array>
#include <atomic>
#include <functional>

#include "core/request.h"
#include "ipc/cpu_handoff.h"
#include "ipc/message.h"
#include "pool/arena.h"
#include "pool/usage_table.h"
#include "scheduler/worker_interface.h"

namespace pyruntime {

using LoanId = std::uint64_t;  // never zero
using ModelCallId = std::uint64_t;

// A doorbell costs a system call and a wake-up, so each side rings only when these flags say that
// the other would not look otherwise. A side sets its flag first and checks the ring after.
struct ChannelPage {
  ArenaId arena;
  Account account;
  pid_t server_thread;
  alignas(64) std::atomic<bool> worker_is_asleep;
  std::atomic<bool> sleeper_is_main_thread;
  std::atomic<bool> worker_needs_room;
  alignas(64) std::atomic<bool> server_was_rung;
  std::atomic<bool> server_needs_room;
  std::atomic<bool> server_is_idle;  // it waits for this worker's one batch, and for no other
  alignas(64) Handoff worker_handoff;
  alignas(64) Handoff server_handoff;
  // An offered batch's id stands in a slot. Whoever swaps it for zero has it: the worker to run it,
  // or the server to take it back.
  alignas(64) std::array<std::atomic<BatchId>, max_batches_per_worker> slots;
  Ring to_worker;
  Ring to_server;

  bool take_batch(std::size_t slot, BatchId batch) {
    return slots[slot].compare_exchange_strong(batch, 0);
  }
};

// The descriptors that a worker starts with, in order.
enum WorkerFd : std::uint8_t {
  channel_fd,
  usage_table_fd,
  arena_fd,
  arena_socket_fd,  // brings other arenas' descriptors
  worker_doorbell_fd,
  server_doorbell_fd,
  worker_fd_count,
};

enum class ToWorker : std::uint8_t {
  batch,
  cancel,          // a claimed call
  credit,          // for a claimed call's responses
  answer,          // a response to a call that the model made
  free,            // an extent of the worker's arena, which it may use again
  free_on_device,  // likewise of one of its slabs
  give_back,       // bytes that the worker had lent
  detach,          // an arena or a slab that is gone
  trim,
  rest,  // it has had no batch for a while
  stop,
};

// Each ends with the bytes copied and the loans repaid since the one before.
enum class ToServer : std::uint8_t {
  result,    // of a batch
  response,  // from a sender
  call,      // to another model
  cancel,    // such a call
  read,      // how many more bytes of such a call's stream it has taken
  repay,     // nothing else
  drop,      // slabs that it has given up
};

// A stream that a model has called for is paused while this much of it is unread. That is far more
// than a client's, because a model may have the callee do something else before it reads on.
inline constexpr std::size_t max_unread_by_model = 64 << 20;
inline constexpr std::size_t never_reads = SIZE_MAX / 2;  // in place of what it has read

// Where a tensor's bytes are.
enum class Placement : std::uint8_t {
  here,             // in the message
  loan,             // to a worker: a new loan; from a worker: part of a loan that it has
  handover,         // from a worker: part of a block of its arena, which the server now counts
  lent,             // from a worker: bytes that its model keeps, for a call that it makes
  device_loan,      // to a worker: a new loan, in a slab
  device_handover,  // from a worker: part of a block of one of its slabs
};

// Who else can see a loan's bytes.
enum class Sharing : std::uint8_t {
  exclusive,
  shared,    // others read them
  borrowed,  // they are a calling model's, which may change them once the call has ended
};

// Each end has its own way to write and read a placement.
using PutBytes = std::function<void(const BufferRef&)>;
using TakeBytes = std::function<BufferRef(Message&)>;

void put_request(ExportQueue& out, const Request& request, const PutBytes& put_bytes);
Request take_request(Message& in, const TakeBytes& take_bytes);
void put_response(ExportQueue& out, const Response& response, const PutBytes& put_bytes);
Response take_response(Message& in, const TakeBytes& take_bytes);

}  // namespace pyruntime
