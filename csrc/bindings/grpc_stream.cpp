// A call's metadata, and ModelStreamInfer, for the grpcio transport.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <utility>

#include "bindings/bindings.h"
#include "codec/grpc_framing.h"
#include "engine/engine.h"
#include "frontend/grpc/infer_stream.h"
#include "frontend/shared_regions.h"

namespace py = pybind11;

namespace pyruntime {
namespace {

using Entries = std::vector<std::pair<std::string, std::string>>;

CallMetadata read_metadata(const Entries& entries, const Entries& forwarded) {
  CallMetadata metadata;
  for (const auto& [name, value] : entries) metadata.read(name, value);
  for (const auto& [name, value] : forwarded) metadata.forward(name, value);
  return metadata;
}

class BoundStream final : InferStream::Transport, Flushable {
 public:
  BoundStream(py::object engine, const CallMetadata& metadata, const SharedRegions* regions,
              py::object on_responses)
      : owner_(std::move(engine)),
        engine_(owner_.cast<Engine&>()),
        on_responses_(std::move(on_responses)),
        quota_(std::make_shared<ConnectionQuota>(engine_.core().memory_limiter())),
        stream_(engine_, metadata, regions, *this, quota_) {}
  BoundStream(const BoundStream&) = delete;
  BoundStream& operator=(const BoundStream&) = delete;
  ~BoundStream() { engine_.withdraw(*this); }

  bool takes_request() const { return stream_.takes_request(); }
  bool is_in_the_way() { return unwritten_.is_in_the_way(); }
  bool is_idle() const { return stream_.is_idle(); }

  void submit(std::string_view message) {
    stream_.submit(copy_message(message, engine_.pool()));
    engine_.run_pass();
  }

  py::object next() {
    std::string message;
    const bool has_message = stream_.next(message);
    unwritten_ = has_message ? UnreadAnswer(stream_.last_answered(), quota_, message.size())
                             : UnreadAnswer();
    engine_.run_pass();
    return has_message ? py::object(py::bytes(message)) : py::none();
  }

  void close() {
    stream_.cancel();
    unwritten_ = {};
    engine_.run_pass();
  }

 private:
  // Python hears when the turn ends, so that it never runs in the middle of the core's work.
  void on_responses() override { engine_.flush_later(*this); }

  void flush() override {
    guarded(on_responses_, [&] { on_responses_(); });
  }

  py::object owner_;  // keeps the engine for as long as the stream
  Engine& engine_;
  py::object on_responses_;
  std::shared_ptr<ConnectionQuota> quota_;
  InferStream stream_;
  UnreadAnswer unwritten_;  // the message that `next` gave last
};

}  // namespace

void bind_grpc_stream(py::module_& module) {
  py::class_<CallMetadata>(module, "CallMetadata").def(py::init(&read_metadata));
  py::class_<BoundStream>(module, "InferStream")
      .def(py::init<py::object, const CallMetadata&, const SharedRegions*, py::object>(),
           py::keep_alive<1, 4>())
      .def_property_readonly("takes_request", &BoundStream::takes_request)
      .def_property_readonly("is_idle", &BoundStream::is_idle)
      .def("is_in_the_way", &BoundStream::is_in_the_way)
      .def("submit", &BoundStream::submit)
      .def("next", &BoundStream::next)
      .def("close", &BoundStream::close);
}

}  // namespace pyruntime
