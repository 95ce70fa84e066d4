// Copies tensors between GPU and host memory when their reader cannot use them where they are. The
// core offers it every request and every response, on a machine with a GPU.
//
// The server never calls CUDA. So this class holds the request or the response back, and sends
// commands to the copy worker, an internal model (pyruntime/worker/copy_worker.py). Later requests
// or responses of the same model queue behind it, so that sequences and streams keep their order.
#pragma once

#include <deque>

#include "core/model.h"
#include "core/request.h"

namespace pyruntime {

class DeviceTransfers final : Caller {
 public:
  using Done = std::function<void(const Status&)>;

  DeviceTransfers(Core& core, std::shared_ptr<Model> copy_worker)
      : core_(core), copy_worker_(std::move(copy_worker)) {}
  DeviceTransfers(const DeviceTransfers&) = delete;
  DeviceTransfers& operator=(const DeviceTransfers&) = delete;

  // Each returns true if it has taken the call or the response, and will pass it on later.
  bool hold(Call& call);
  bool hold(Call& call, Response& response);

  // Returns true if `Model::abandon` must wait for held requests. It is then called after them.
  bool hold_abandon(const Model& model, const SequenceId& id);

  // Has the copy worker open a client's memory and check that it contains the range. The memory
  // stays open only if it is registered.
  void visit(const CudaRange& range, Done done);

 private:
  // A model, and whether this is the queue of its responses or of its requests.
  using QueueKey = std::pair<const Model*, bool>;

  // Where one of the copy worker's outputs goes.
  struct Destination {
    BufferRef* target;
    bool is_preview;  // a host copy for the cache and the trace; the tensor stays on its GPU
    BufferRef bytes{};
  };

  struct Transfer {
    Call* call;
    std::optional<Response> response{};
    Tensors commands{};
    std::vector<Destination> destinations{};
    std::optional<Status> outcome{};
    std::vector<SequenceId> abandoned{};  // to abandon once the request has been passed on

    QueueKey key() const { return {call->model.get(), response.has_value()}; }
    void fetch(Tensor& tensor, bool is_preview);
    void swap_previews() {
      for (Destination& destination : destinations) {
        if (destination.is_preview) std::swap(*destination.target, destination.bytes);
      }
    }
  };

  static void plan_request(Transfer& transfer);
  static void plan_response(Transfer& transfer, Response& response);
  void enqueue(Transfer transfer);
  void call_copy_worker(Tensors commands, std::uint64_t tag);
  void on_response(std::uint64_t tag, Response response) override;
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
