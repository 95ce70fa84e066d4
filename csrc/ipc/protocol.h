// The protocol of a channel, which connects the server to one worker process.
//
// A channel is a ChannelPage in shared memory, with a ring of messages in each direction.
// WorkerLink is the server's end, and ServerLink is the worker's. This header defines that page,
// the kinds of message, and how requests and responses are serialised.
//
// A small tensor is copied into its message. A large one stays in the pool, and the message only
// says where it is (BytesLocation).
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <optional>
#include <utility>

#include "core/request.h"
#include "ipc/core_demand.h"
#include "ipc/cpu_handoff.h"
#include "ipc/doorbell.h"
#include "ipc/message.h"
#include "pool/arena.h"
#include "pool/usage_table.h"
#include "scheduler/worker_interface.h"

namespace pyruntime {

// Names a pool buffer that the server has passed to a worker. The server keeps the buffer alive
// until the worker releases the handle, or dies. It is never zero.
using BufferHandle = std::uint64_t;
// Names a call that a worker's model makes to another model.
using ModelCallId = std::uint64_t;

// Ringing a doorbell costs a system call and a wake-up, so each side rings only when these flags
// say that the other would otherwise miss the message. To avoid a lost wake-up, a side always sets
// its flag first and then checks the ring.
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
  alignas(64) std::atomic<CoreReport> core_report;  // only for a worker that divides the cores
  alignas(64) CpuHandoff worker_handoff;
  alignas(64) CpuHandoff server_handoff;
  // Each batch that the server has offered has its id in a slot. Whichever side first swaps the id
  // for zero owns the batch: the worker to run it, or the server to take it back.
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
  arena_socket_fd,  // see `make_arena_socket`
  worker_doorbell_fd,
  server_doorbell_fd,
  worker_fd_count,
};

enum class ToWorker : std::uint8_t {
  batch,            // requests to execute, once the worker has claimed the batch's slot
  cancel,           // a request that the worker has claimed is cancelled
  credit,           // a streaming request may send more responses
  response,         // to a call that the worker's model made
  free,             // a block of the worker's arena may be used again
  free_on_device,   // the same, for a block of one of its GPU slabs
  return_borrowed,  // the server has finished with bytes that the worker lent it
  detach,           // unmap an arena or a slab that no longer exists
  trim,             // give unused pool memory back to the system
  trim_heap,        // the worker has been idle for a while, so it should shrink its heap too
  stop,             // leave the loop, after the batches that have been offered
};

// Each of these messages ends with the number of tensor bytes that the worker has copied, and the
// handles that it has released, since its previous message.
enum class ToServer : std::uint8_t {
  result,         // the responses to a batch
  response,       // one response, from a model's response sender
  call,           // the model calls another model
  cancel,         // the model cancels such a call
  read,           // the model has read this many more bytes of such a call's stream
  release,        // has no content but the released handles
  dropped_slabs,  // GPU slabs that the worker has freed
};

// When a model calls a decoupled model, the stream is paused while this many bytes are unread. The
// limit is far above a client's, because the caller may send the callee other work before it reads.
inline constexpr std::size_t max_unread_by_model = 64 << 20;
// Sent as the count of a `read` when the model has abandoned the stream, so that it never pauses.
inline constexpr std::size_t never_reads = SIZE_MAX / 2;

// Where a message says that a tensor's bytes are.
enum class BytesLocation : std::uint8_t {
  in_message,
  handle,           // to a worker: a new BufferHandle; from a worker: part of one that it holds
  handover,         // from a worker: a block of its arena, which the server owns from now on
  borrowed,         // from a worker: an input of a call, which the calling model also keeps
  device_handle,    // to a worker: a new BufferHandle, for bytes in a GPU slab
  device_handover,  // from a worker: a block of one of its GPU slabs
};

// Who else can see the bytes behind a BufferHandle.
enum class Sharing : std::uint8_t {
  exclusive,  // nobody, so the model may overwrite them
  shared,     // other steps read them
  borrowed,   // they belong to a calling model, which may change them once its call has ended
};

// These write and read a BytesLocation and its details. The server implements them with
// SharedBuffers, and a worker with WorkerMemory.
using PutBytes = std::function<void(const BufferRef&)>;
using TakeBytes = std::function<BufferRef(Message&)>;

void put_request(Outbox& out, const Request& request, const PutBytes& put_bytes);
Request take_request(Message& in, const TakeBytes& take_bytes);
void put_response(Outbox& out, const Response& response, const PutBytes& put_bytes);
Response take_response(Message& in, const TakeBytes& take_bytes);

// The arena socket is a Unix socket that passes file descriptors of shared memory. Before the
// server sends a worker a tensor that lies in another process's arena, it sends that arena's
// descriptor, so that the worker can map it. Descriptors of GPU slabs travel both ways.
// This returns its two ends.
std::pair<Descriptor, Descriptor> make_arena_socket();

// Neither of these blocks. Sending returns false if the worker has died or the socket is full, and
// receiving returns nothing if no descriptor is waiting.
bool send_arena(const Descriptor& socket, ArenaId id, const Descriptor& file);
std::optional<std::pair<ArenaId, Descriptor>> receive_arena(const Descriptor& socket);

}  // namespace pyruntime
