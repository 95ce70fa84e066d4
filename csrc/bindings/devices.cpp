// Binds the server's side of GPU memory: the pools' limits and usage, and clients' CUDA handles.
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "cuda/driver.h"
#include "engine/engine.h"

namespace py = pybind11;

namespace pyruntime {
namespace {

void open_devices(Engine& engine, std::shared_ptr<Model> copy_worker,
                  const std::vector<std::size_t>& limits, std::size_t pinned) {
  engine.pool().open_devices(limits, pinned);
  engine.core().open_transfers(std::move(copy_worker));
}

py::list device_pools(Engine& engine) {
  py::list rows;
  int device = 0;
  for (const std::size_t leased : engine.pool().pool_state().leased_on_device) {
    const UsageTable usage_table = engine.pool().usage_table().of_device(device++);
    rows.append(py::make_tuple(usage_table.limit(), usage_table.total(), leased));
  }
  return rows;
}

py::tuple pinned_pool(Engine& engine) {
  const UsageTable usage_table = engine.pool().usage_table().of_pinned();
  return py::make_tuple(usage_table.limit(), usage_table.total());
}

void visit_cuda_memory(Engine& engine, std::string handle, std::int64_t device, std::uint64_t size,
                       bool is_registered, py::function on_done) {
  DeviceTransfers* transfers = engine.core().transfers();
  invariant(transfers != nullptr);
  auto memory = std::make_shared<CudaMemory>(CudaMemory{std::move(handle), device, is_registered});
  engine.core().set_time(Engine::now());
  transfers->visit({std::move(memory), 0, size},
                   [on_done = std::move(on_done)](const Status& status) {
                     guarded(on_done, [&] { on_done(lossy_str(status.message)); });
                   });
  engine.run_pass();
}

}  // namespace

void bind_devices(py::module_& module) {
  module.def("has_cuda_driver", &cuda::has_driver, py::call_guard<py::gil_scoped_release>());
  module.def("open_devices", &open_devices);
  module.def("device_pools", &device_pools);
  module.def("pinned_pool", &pinned_pool);
  module.def("visit_cuda_memory", &visit_cuda_memory);
}

}  // namespace pyruntime
