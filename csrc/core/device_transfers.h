// Gets a call's tensors to where their reader needs them, when some are on a GPU.
//
// The server never calls CUDA. It holds the request or the response back, and has the *mover*, a
// model of its own (pyruntime/worker/copy_worker.py), make the copies. What comes later for the
// same model waits behind, so that sequences and streams keep their order.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <unordered_map>

#include "core/cuda_ranges.h"
#include "core/model.h"

namespace pyruntime {

class DeviceTransfers final : Caller {
 public:
  using Done = std::function<void(const Status&)>;

  DeviceTransfers(Core& core, std::shared_ptr<Model> copy_worker)
      : core_(core), copy_worker_(std::move(copy_worker)) {}
  DeviceTransfers(const DeviceTransfers&) = delete;
  DeviceTransfers& operator=(const DeviceTransfers&) = delete;
  ~DeviceTransfers() = default;

  // Each says whether it has taken over, and will hand the call or the response on later.
  bool hold(Call& call);
  bool hold(Call& call, Response& response);

  // Takes over `Model::abandon`, if that must wait for requests that are held.
  bool hold_abandon(const Model& model, const SequenceId& id);

  // Has the mover check that a client's memory holds the range. It stays open if it is registered.
  void visit(const CudaRange& range, Done done);

 private:
  // The requests or the responses of one model.
  using Lane = std::pair<const Model*, bool>;

  // Where one of the mover's outputs goes.
  struct Arrival {
    BufferRef* place;
    bool is_glimpse;  // only for the cache and the trace: the tensor itself stays on its GPU
    BufferRef bytes{};
  };

  struct Transit {
    Call* call;
    std::optional<Response> response{};
    Tensors orders{};
    std::vector<Arrival> arrivals{};
    std::optional<Status> outcome{};
    std::vector<SequenceId> abandoned{};  // once the request has gone on

    Lane lane() const { return {call->model.get(), response.has_value()}; }
    void fetch(Tensor& tensor, bool is_glimpse);
    void swap_glimpses();
  };

  static void plan_request(Transit& transit);
  static void plan_response(Transit& transit, Response& response);
  void depart(Transit transit);
  void call_copy_worker(Tensors orders, std::uint64_t tag);
  void on_response(std::uint64_t tag, Response response) override;
  void release_request(Transit& transit, const Status& outcome);
  void release_response(Transit& transit, Response& response, const Status& outcome);

  Core& core_;
  std::shared_ptr<Model> copy_worker_;
  std::uint64_t last_tag_ = 0;
  std::unordered_map<std::uint64_t, Transit> transits_;
  std::map<Lane, std::deque<std::uint64_t>> lanes_;  // none is empty
  std::unordered_map<std::uint64_t, Done> visits_;
};

}  // namespace pyruntime
