// Binds PacketCall, by which Python calls a model with a packet, and the Transcript of such a call.
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/packets.h"
#include "engine/engine.h"
#include "frontend/infer_context.h"
#include "graph/packet_conversion.h"
#include "trace/transcript.h"

namespace py = pybind11;
using namespace py::literals;

namespace pyruntime {
namespace {

class PacketCall final : Caller, Flushable {
 public:
  PacketCall(std::string model, std::string version, const HeldPacket& held,
             std::optional<std::uint64_t> timeout_us, py::function on_done,
             std::optional<std::pair<std::string, std::string>> http_trace,
             std::shared_ptr<Transcript> transcript, Reservation* reservation)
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
    const Instant deadline = timeout_us ? after(Engine::now(), microseconds(*timeout_us)) : never;
    call_ = infer_context_.submit(*this, 0, deadline);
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

void bind_transcript(py::module_& module) {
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
}

}  // namespace

void bind_packet_calls(py::module_& module) {
  bind_transcript(module);
  py::class_<PacketCall>(module, "PacketCall")
      .def(py::init<std::string, std::string, const HeldPacket&, std::optional<std::uint64_t>,
                    py::function, std::optional<std::pair<std::string, std::string>>,
                    std::shared_ptr<Transcript>, Reservation*>(),
           "model"_a, "version"_a, "packet"_a, "timeout_us"_a, "on_done"_a, "http_trace"_a,
           "transcript"_a = py::none(), "reservation"_a = py::none())
      .def("cancel", &PacketCall::cancel);
}

}  // namespace pyruntime
