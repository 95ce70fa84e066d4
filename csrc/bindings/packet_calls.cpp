// Calls with packets between Python and the core. Python calls a model through a PacketCall, which
// may keep a Transcript. A running graph calls Python through the CallbackModel behind a callback
// node, and through the CompletionTracker that follows a Kafka record.

#include <unordered_map>

#include "bindings/packets.h"
#include "core/completion_tracker.h"
#include "frontend/infer_context.h"
#include "graph/packet_conversion.h"
#include "trace/transcript.h"

namespace pyruntime {
namespace {

using HttpTrace = std::optional<std::pair<std::string, std::string>>;  // traceparent and tracestate

class PacketCall final : Caller, Flushable {
 public:
  PacketCall(std::string model, std::string version, const HeldPacket& held, py::function on_done,
             HttpTrace http_trace, std::shared_ptr<Transcript> transcript, Reservation* reservation)
      : result_{held.engine, {}},
        sent_{held.packet.context, held.packet.tags.format},
        engine_(held.engine.cast<Engine&>()),
        infer_context_(engine_,
                       {std::move(model), std::move(version), {held.packet.context, {}, {}}, {}},
                       nullptr),
        on_done_(std::move(on_done)) {
    infer_context_.require_one_response();
    infer_context_.request() = infer_context_.model().takes_packets()
                                   ? packet_request(held.packet.share())
                                   : tensor_request(held.packet.share());
    infer_context_.request().trace = std::move(transcript);
    if (reservation != nullptr) infer_context_.request().reservation = std::move(*reservation);
    if (!http_trace) infer_context_.admit_regardless();
    if (http_trace && engine_.tracer().is_on()) {
      infer_context_.arrival() = {Protocol::http, Engine::now(), std::move(http_trace->first),
                                  std::move(http_trace->second)};
    }
    call_ = infer_context_.submit(*this, 0, never);
    engine_.run_pass();
  }
  PacketCall(const PacketCall&) = delete;
  PacketCall& operator=(const PacketCall&) = delete;
  ~PacketCall() { abandon(); }

  void cancel() {
    abandon();
    engine_.run_pass();
  }

 private:
  void on_response(std::uint64_t, Response response) override {
    call_ = 0;
    infer_context_.prepare(response);
    result_.packet = response_packet(std::move(response), infer_context_.model(), std::move(sent_));
    engine_.flush_later(*this);
  }

  void flush() override {
    const py::object on_done = std::move(on_done_);  // it may destroy `this`
    guarded(on_done, [&] { on_done(HeldPacket{result_.engine, std::move(result_.packet)}); });
  }

  void abandon() {
    if (call_ != 0) engine_.cancel(std::exchange(call_, 0));
    engine_.withdraw(*this);
  }

  HeldPacket result_;
  InheritedFields sent_;
  Engine& engine_;
  InferContext infer_context_;
  py::object on_done_;
  CallId call_ = 0;
};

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

void bind_packet_calls(py::module_& module) {
  py::class_<Transcript, std::shared_ptr<Transcript>>(module, "Transcript")
      .def(py::init())
      .def("take", [](Transcript& self, const py::object& engine) {
        py::list calls;
        for (auto& [id, call] : self.take()) {
          const py::object response =
              call.response ? py::cast(HeldPacket{engine, std::move(*call.response)}) : py::none();
          calls.append(py::make_tuple(id, call.parent, call.node, call.model, call.version,
                                      HeldPacket{engine, std::move(call.request)}, response,
                                      call.took.count()));
        }
        return calls;
      });

  py::class_<PacketCall>(module, "PacketCall")
      .def(py::init<std::string, std::string, const HeldPacket&, py::function, HttpTrace,
                    std::shared_ptr<Transcript>, Reservation*>())
      .def("cancel", &PacketCall::cancel);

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
