// Binds the Engine, which the event loop drives, and the links that connect workers to it.
#include "engine/engine.h"

#include <pybind11/native_enum.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <csignal>

#include "bindings/bindings.h"

namespace py = pybind11;

namespace pyruntime {
namespace {

auto message_callback(py::function callback) {
  return [callback = std::move(callback)](const std::string& message) {
    guarded(callback, [&] { callback(lossy_str(message)); });
  };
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
                               const Duration time = now - std::min(now, self.silent_since());
                               return std::chrono::duration<double>(time).count();
                             })
      .def("seconds_abandoned",
           [](WorkerLink& self) {
             return std::chrono::duration<double>(self.time_abandoned(Engine::now())).count();
           })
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
      .def(py::init([](std::size_t pool_bytes, bool hands_off, py::function warn) {
        return std::make_unique<Engine>(pool_bytes, hands_off, message_callback(std::move(warn)));
      }))
      .def_property_readonly("doorbell_fd", &Engine::doorbell_fd)
      .def_property_readonly("timer_fd", &Engine::timer_fd)
      .def_property_readonly("open_calls", [](Engine& self) { return self.core().open_calls(); })
      .def_property_readonly("pool_limit_bytes",
                             [](Engine& self) { return self.pool().usage_table().limit(); })
      .def_property_readonly("pool_resident_bytes",
                             [](Engine& self) { return self.pool().usage_table().total(); })
      .def_property_readonly("pool_leased_bytes",
                             [](Engine& self) { return self.pool().leased_bytes(); })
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
                      std::string_view version) { return self.find(name, version); })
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
      .def("spin_for", [](Engine& self, std::uint64_t us) { self.spin_for(microseconds(us)); })
      .def("on_doorbell", &Engine::on_doorbell)
      .def("on_timer", &Engine::on_timer)
      .def("open_link", &Engine::open_link, py::keep_alive<0, 1>())
      .def("close_link", &Engine::close_link);
}

}  // namespace pyruntime
