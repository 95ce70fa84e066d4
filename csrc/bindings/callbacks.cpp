// The two ways in which a running graph calls Python: the CallbackModel behind a callback node, and
// the CompletionTracker that follows a Kafka record.
#include <pybind11/stl.h>

#include <unordered_map>

#include "bindings/bindings.h"
#include "bindings/packets.h"
#include "core/completion_tracker.h"
#include "engine/engine.h"
#include "graph/packet_conversion.h"

namespace py = pybind11;

namespace pyruntime {
namespace {

// A model whose calls Python answers. Python is notified at the end of the engine's pass, so that
// it never runs in the middle of the core's work.
class CallbackModel final : public Model, Flushable {
 public:
  CallbackModel(Engine& engine, std::string label, py::function on_start, py::function on_cancel)
      : Model(engine.core(), std::move(label), 1,
              {.inputs = {}, .outputs = {}, .is_schemaless = true}),
        engine_(engine),
        on_start_(std::move(on_start)),
        on_cancel_(std::move(on_cancel)) {}

  bool is_ready() const override { return true; }
  bool takes_packets() const override { return true; }

  // Does nothing if the call was cancelled.
  void answer(CallId id, Response response) {
    const auto open = calls_.extract(id);
    if (!open) return;
    core().set_time(Engine::now());
    core().respond(*open.mapped(), std::move(response));
    engine_.run_pass();
  }

 private:
  void start(Call& call) override {
    calls_.emplace(call.id, &call);
    notify_later(call.id);
  }
  void cancel(Call& call) override {
    calls_.erase(call.id);
    notify_later(call.id);
    core().respond(call, cancelled_response());
  }

  // Python learns that the call has started or, if it has gone by then, that it was cancelled.
  void notify_later(CallId id) {
    changed_calls_.push_back(id);
    self_ = shared_from_this();
    engine_.flush_later(*this);
  }

  void flush() override {
    const std::shared_ptr<Model> self = std::move(self_);
    for (const CallId id : std::exchange(changed_calls_, {})) {
      if (!guarded(on_start_, [&] { notify(id); })) {
        answer(id, {.status = {Code::internal, "it failed; the server's log has the cause"}});
      }
    }
  }

  void notify(CallId id) {
    const auto open = calls_.find(id);
    if (open == calls_.end()) {
      on_cancel_(id);
      return;
    }
    Request& request = open->second->request;
    std::optional<double> seconds;
    if (request.deadline != never) {
      seconds = std::chrono::duration<double>(request.deadline - Engine::now()).count();
    }
    on_start_(std::static_pointer_cast<CallbackModel>(shared_from_this()), id,
              HeldPacket{py::cast(&engine_), std::move(*request.packet)}, seconds);
  }

  Engine& engine_;
  py::function on_start_;
  py::function on_cancel_;
  std::unordered_map<CallId, Call*> calls_;
  std::vector<CallId> changed_calls_;
  std::shared_ptr<Model> self_;  // keeps this alive until Python is notified
};

// It too notifies Python at the end of the pass, by when it may be busy again.
class PythonCompletionTracker final : public CompletionTracker, Flushable {
 public:
  PythonCompletionTracker(Engine& engine, std::string subject, py::function on_change)
      : CompletionTracker(std::move(subject)), engine_(engine), on_change_(std::move(on_change)) {}

  // From then on it holds nothing of Python's, so any thread may destroy it.
  void close() override {
    CompletionTracker::close();
    on_change_ = {};
  }

 private:
  void on_change() override {
    if (!is_open()) return;
    self_ = shared_from_this();
    engine_.flush_later(*this);
    if (is_incomplete()) engine_.run_pass_soon();  // a graph is destroyed outside of any pass
  }

  void flush() override {
    const std::shared_ptr<CompletionTracker> self = std::move(self_);
    if (is_open()) guarded(on_change_, [&] { on_change_(); });
  }

  Engine& engine_;
  py::function on_change_;
  std::shared_ptr<CompletionTracker> self_;  // keeps this alive until Python is notified
};

}  // namespace

void bind_callbacks(py::module_& module) {
  py::class_<CallbackModel, Model, std::shared_ptr<CallbackModel>>(module, "CallbackModel")
      .def(py::init<Engine&, std::string, py::function, py::function>())
      .def("finish",
           [](CallbackModel& self, CallId call, std::uint32_t port, const HeldPacket& held) {
             Response response = packet_response(held.packet.share());
             response.packet->port = port;
             self.answer(call, std::move(response));
           })
      .def("fail", [](CallbackModel& self, CallId call, Code code, std::string message) {
        self.answer(call, {.status = {code, std::move(message)}});
      });

  py::class_<CompletionTracker, std::shared_ptr<CompletionTracker>>(module, "CompletionTracker")
      .def(py::init([](Engine& engine, std::string subject,
                       py::function on_change) -> std::shared_ptr<CompletionTracker> {
        return std::make_shared<PythonCompletionTracker>(engine, std::move(subject),
                                                         std::move(on_change));
      }))
      .def_property_readonly("is_busy", &CompletionTracker::is_busy)
      .def_property_readonly("is_working", &CompletionTracker::is_working)
      .def_property_readonly("is_incomplete", &CompletionTracker::is_incomplete)
      .def_property_readonly("is_awaited", &CompletionTracker::is_awaited)
      .def_property_readonly("nbytes", &CompletionTracker::bytes)
      .def("mark_incomplete", &CompletionTracker::mark_incomplete)
      .def("close", &CompletionTracker::close);
}

}  // namespace pyruntime
