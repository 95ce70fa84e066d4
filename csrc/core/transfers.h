// Holds a request or a response back while its tensors are copied to where their reader needs them.
//
// The server never calls CUDA, so copies to and from a GPU are commands to the copy worker, an
// internal model (pyruntime/worker/copy_worker.py). A request's HostCopies follow those. Whatever
// must keep its order queues behind what is held, as the requests of a sequence or a stream do.
#pragma once

#include <deque>
#include <tuple>

#include "core/model.h"
#include "core/request.h"

namespace pyruntime {

class Transfers final : Caller {
 public:
  using Done = std::function<void(const Status&)>;

  explicit Transfers(Core& core) : core_(core) {}
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;

  void set_copy_worker(std::shared_ptr<Model> model) { copy_worker_ = std::move(model); }

  // If not, there is no need to offer it the call or its responses.
  bool may_hold(const Call& call) const {
    return copy_worker_ != nullptr || call.request.host_copies != nullptr || !queues_.empty();
  }
  // Each returns true if it has taken the call or the response, and will pass it on later.
  bool hold(Call& call);
  bool hold(Call& call, Response& response);

  // Returns true if `Model::abandon` must wait for held requests. It is then called after them.
  bool hold_abandon(const Model& model, const SequenceId& id);

  // Has the copy worker open a client's memory and check that it contains the range. The memory
  // stays open only if it is registered.
  void visit(const CudaRange& range, Done done);

 private:
  // A model, whether this is a queue of its responses or of its requests, and whose they are. That
  // is null for the queue that all callers share.
  using QueueKey = std::tuple<const Model*, bool, const void*>;

  // Where one of the copy worker's outputs goes.
  struct Destination {
    BufferRef* target;
    bool is_preview;  // a host copy for the cache and the trace; the tensor stays on its GPU
    BufferRef bytes{};
  };

  struct Transfer {
    Call* call;
    QueueKey key;
    std::optional<Response> response{};
    Tensors commands{};
    std::vector<Destination> destinations{};
    std::optional<Status> outcome{};
    std::vector<SequenceId> abandoned{};  // to abandon once the request has been passed on

    bool is_idle() const { return commands.empty() && call->request.host_copies == nullptr; }
    void fetch(Tensor& tensor, bool is_preview);
    void swap_previews() {
      for (Destination& destination : destinations) {
        if (destination.is_preview) std::swap(*destination.target, destination.bytes);
      }
    }
  };

  static QueueKey queue_of(const Call& call, bool is_response);
  static void plan_request(Transfer& transfer);
  static void plan_response(Transfer& transfer, Response& response);
  void enqueue(Transfer transfer);
  void call_copy_worker(Tensors commands, std::uint64_t tag);
  void on_response(std::uint64_t tag, Response response) override;
  void copy_on_host(std::uint64_t tag);
  void finish(std::uint64_t tag, const Status& result);
  void release_request(Transfer& transfer, const Status& outcome);
  void release_response(Transfer& transfer, Response& response, const Status& outcome);

  Core& core_;
  std::shared_ptr<Model> copy_worker_;
  std::uint64_t last_tag_ = 0;
  std::unordered_map<std::uint64_t, Transfer> transfers_;
  std::map<QueueKey, std::deque<std::uint64_t>> queues_;  // none is empty
  std::unordered_map<std::uint64_t, Done> visits_;
};

}  // namespace pyruntime
