// Binds the Engine, which the event loop drives, its links to workers, and its pools of GPU memory.
#include <unistd.h>

#include <csignal>

#include "bindings/bindings.h"
#include "cuda/driver.h"
#include "engine/engine.h"

namespace pyruntime {
namespace {

double in_seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

auto message_callback(py::function callback) {
  return [callback = std::move(callback)](const std::string& message) {
    guarded(callback, [&] { callback(lossy_str(message)); });
  };
}

void open_devices(Engine& engine, std::shared_ptr<Model> copy_worker,
                  const std::vector<std::size_t>& limits, std::size_t pinned) {
  engine.pool().open_devices(limits, pinned);
  engine.core().open_transfers(std::move(copy_worker));
}

py::tuple host_pool(Engine& engine) {
  const auto& usage_table = engine.pool().usage_table();
  return py::make_tuple(usage_table.limit(), usage_table.total(), engine.pool().leased_bytes());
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
  auto memory = std::make_shared<CudaMemory>(CudaMemory{std::move(handle), device, is_registered});
  engine.core().set_time(Engine::now());
  engine.core().transfers().visit({std::move(memory), 0, size},
                                  [on_done = std::move(on_done)](const Status& status) {
                                    guarded(on_done, [&] { on_done(lossy_str(status.message)); });
                                  });
  engine.run_pass();
}

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<WorkerLink, std::shared_ptr<WorkerLink>>(module, "WorkerLink")
      .def("take_worker_fds",
           [](WorkerLink& self) {
             std::vector<int> fds;
             for (Descriptor& file : self.take_worker_fds()) fds.push_back(file.release());
             return fds;
           })
      .def("serve",
           [](WorkerLink& self, std::shared_ptr<Scheduler> scheduler, pid_t pid,
              py::function on_corrupt) {
             self.serve(std::move(scheduler), pid, message_callback(std::move(on_corrupt)));
           })
      .def_property_readonly("silent_seconds",
                             [](const WorkerLink& self) {
                               const Instant now = Engine::now();
                               return in_seconds(now - std::min(now, self.silent_since()));
                             })
      .def("seconds_abandoned",
           [](WorkerLink& self) { return in_seconds(self.time_abandoned(Engine::now())); })
      .def("report_core_demand", &WorkerLink::report_core_demand)
      .def("stop", &WorkerLink::stop);

  module.def("exit_after", [](unsigned seconds) {
    (void)std::signal(SIGALRM, [](int) { _exit(1); });
    alarm(seconds);
  });

  py::native_enum<Engine::Phase>(module, "Phase", "enum.Enum")
      .value("STARTING", Engine::Phase::starting)
      .value("SERVING", Engine::Phase::serving)
      .value("LEAVING", Engine::Phase::leaving)
      .value("STOPPING", Engine::Phase::stopping)
      .finalize();
  py::class_<Engine>(module, "Engine")
      .def(py::init([](std::size_t pool_bytes, py::function warn) {
        return std::make_unique<Engine>(pool_bytes, message_callback(std::move(warn)));
      }))
      .def_property_readonly("doorbell_fd", &Engine::doorbell_fd)
      .def_property_readonly("timer_fd", &Engine::timer_fd)
      .def_property_readonly("host_pool", &host_pool)
      .def_property(
          "max_waiting_bytes", [](Engine& self) { return self.core().memory_limiter()->limit; },
          [](Engine& self, std::size_t bytes) {
            invariant(self.core().memory_limiter()->bytes == 0);
            self.core().memory_limiter()->limit = bytes;
          })
      .def_property_readonly("waiting_bytes",
                             [](Engine& self) { return self.core().memory_limiter()->bytes; })
      .def_property_readonly("common_quota",
                             [](Engine& self) { return self.core().common_quota(); })
      .def_property("phase", &Engine::phase, &Engine::set_phase)
      .def("trim_heap_too", &Engine::trim_heap_too)
      .def_property_readonly("tracer", &Engine::tracer)
      .def("find", [](const Engine& self, std::string_view name,
                      std::string_view version) { return self.look_up(name, version); })
      .def("publish",
           [](Engine& self, const std::string& name, std::vector<std::shared_ptr<Model>> versions) {
             self.core().publish(name, std::move(versions));
           })
      .def("explain_absence",
           [](Engine& self, const std::string& name, Code code, std::string why) {
             self.core().registry().explain_absence(name, {code, std::move(why)});
           })
      .def("when_drained",
           [](Engine& self, std::shared_ptr<Model> model, bool counts_calls, py::function done) {
             self.core().when_drained(std::move(model), counts_calls,
                                      [done = std::move(done)] { guarded(done, [&] { done(); }); });
           })
      .def("open_cache",
           [](Engine& self, std::size_t bytes) { self.core().open_cache(bytes, Engine::now); })
      .def_property_readonly("has_cache",
                             [](Engine& self) { return self.core().cache() != nullptr; })
      .def("run_pass", &Engine::run_pass)
      .def("defer_with",
           [](Engine& self, py::object defer) {
             if (defer.is_none()) return self.defer_with(nullptr);
             self.defer_with([defer = std::move(defer)] { defer(); });
           })
      .def("on_deferred", &Engine::on_deferred)
      .def("allow_polling", &Engine::allow_polling)
      .def("on_doorbell", &Engine::on_doorbell)
      .def("on_timer", &Engine::on_timer)
      .def_property_readonly("bulk_fd", [](Engine& self) { return self.bulk_jobs().fd(); })
      .def("on_bulk_done", &Engine::on_bulk_done)
      .def("open_link", &Engine::open_link, py::keep_alive<0, 1>())
      .def("close_link", &Engine::close_link);

  // The server's side of GPU memory: the pools' limits and usage, and clients' CUDA handles.
  module.def("has_cuda_driver", &cuda::has_driver, py::call_guard<py::gil_scoped_release>());
  module.def("open_devices", &open_devices);
  module.def("device_pools", &device_pools);
  module.def("pinned_pool", &pinned_pool);
  module.def("visit_cuda_memory", &visit_cuda_memory);
}

}  // namespace pyruntime
