// The native gRPC session, joined to an asyncio transport.
#include <pybind11/pybind11.h>

#include <optional>
#include <utility>

#include "bindings/bindings.h"
#include "frontend/grpc/session.h"
#include "frontend/shared_regions.h"

namespace py = pybind11;

namespace pyruntime {
namespace {

// From a `Guard` of pyruntime/frontends/grpc/guard.py, or None.
std::optional<GrpcGuard> guard_of(const py::object& guard) {
  if (guard.is_none()) return std::nullopt;
  GrpcGuard bound;
  for (const py::handle name : guard.attr("secret_names")) {
    bound.secret_names.insert(name.cast<std::string>());
  }
  bound.restricts_inference = guard.attr("restricts_inference").cast<bool>();
  bound.refusal = [ask = py::object(guard.attr("refusal"))](std::string_view path,
                                                            const GrpcGuard::Secrets& secrets) {
    std::string refusal = "the call's keys could not be checked; see the server's log";
    guarded(ask, [&] {
      const py::dict shown;
      for (const auto& [name, value] : secrets) shown[py::bytes(name)] = py::bytes(value);
      refusal = ask(lossy_str(path), shown).cast<std::string>();
    });
    return refusal;
  };
  return bound;
}

// From a `KeepaliveOptions` of pyruntime/options/fields.py.
KeepaliveOptions keepalive_of(const py::object& options) {
  const auto duration = [&](const char* name) -> Duration {
    return std::chrono::milliseconds(options.attr(name).cast<std::int64_t>());
  };
  const auto unless_zero = [](Duration span) {
    return span == Duration{} ? Duration::max() : span;
  };
  return {.time = duration("time_ms"),
          .timeout = duration("timeout_ms"),
          .permits_without_calls = options.attr("permits_without_calls").cast<bool>(),
          .max_pings_without_data = options.attr("max_pings_without_data").cast<std::uint32_t>(),
          .min_ping_interval = duration("min_ping_interval_ms"),
          .max_ping_strikes = options.attr("max_ping_strikes").cast<std::uint32_t>(),
          .max_age = unless_zero(duration("max_age_ms")),
          .max_age_grace = unless_zero(duration("max_age_grace_ms"))};
}

class BoundSession final : GrpcTransport {
 public:
  BoundSession(py::object engine, py::object host, bool forwards_metadata, bool compresses,
               const SharedRegions* regions)
      : owner_(std::move(engine)),
        engine_(owner_.cast<Engine&>()),
        host_(std::move(host)),
        write_(host_.attr("write")),
        guard_(guard_of(host_.attr("guard"))) {
    session_.emplace(
        engine_, static_cast<GrpcTransport&>(*this),
        GrpcSettings{forwards_metadata, compresses, regions, guard_ ? &*guard_ : nullptr,
                     keepalive_of(host_.attr("keepalive"))});
  }

  py::memoryview read_buffer() {
    if (!session_) throw py::value_error("the session is closed");
    const std::span<std::byte> buffer = session_->read_buffer();
    return py::memoryview::from_memory(buffer.data(), static_cast<py::ssize_t>(buffer.size()));
  }

  bool receive(std::size_t count) {
    if (!session_) return false;
    session_->receive(count);
    engine_.run_pass_soon(this);
    return session_ && session_->is_in_large_frame();
  }

  // Calls the session, and lets the engine act on what it did.
  template <auto method, typename... Arguments>
  void drive(const Arguments&... arguments) {
    if (!session_) return;
    (*session_.*method)(arguments...);
    engine_.run_pass();
  }

  // The same for one of its calls, unless the client has left that.
  template <auto method, typename... Arguments>
  void drive_call(StreamId id, const Arguments&... arguments) {
    GrpcCall* call = session_ ? session_->find(id) : nullptr;
    if (call == nullptr) return;
    (call->*method)(arguments...);
    engine_.run_pass();
  }

  void end(StreamId id, Code code, std::string message) {
    drive_call<&GrpcCall::end>(id, Status{code, std::move(message)});
  }

  void close() {
    session_.reset();
    host_ = write_ = py::none();
    engine_.run_pass();
  }

 private:
  bool on_open(StreamId call, std::string_view path, std::string_view model) override {
    bool is_served = false;
    guarded(host_, [&] {
      is_served = host_.attr("on_open")(call, lossy_str(path), lossy_str(model)).cast<bool>();
    });
    return is_served;
  }

  void on_message(StreamId call, std::optional<std::string_view> message) override {
    guarded(host_, [&] {
      host_.attr("on_message")(call, message ? py::object(py::bytes(*message)) : py::none());
    });
  }

  void on_close(StreamId call) override {
    guarded(host_, [&] { host_.attr("on_close")(call); });
  }

  void inflate(StreamId call, std::string_view encoding, std::string_view message) override {
    guarded(host_, [&] { host_.attr("inflate")(call, encoding, py::bytes(message)); });
  }

  void deflate(StreamId call, std::string_view encoding, std::string_view message) override {
    guarded(host_, [&] { host_.attr("deflate")(call, encoding, py::bytes(message)); });
  }

  bool forwards(std::string_view name) override {
    bool is_forwarded = false;
    guarded(host_, [&] { is_forwarded = host_.attr("forwards")(lossy_str(name)).cast<bool>(); });
    return is_forwarded;
  }

  void write(std::string_view bytes) override {
    guarded(host_, [&] { write_(py::bytes(bytes)); });
  }

  void finish() override {
    guarded(host_, [&] { host_.attr("finish")(); });
  }

  void abort() override {
    guarded(host_, [&] { host_.attr("abort")(); });
  }

  py::object owner_;  // keeps the engine for as long as the session
  Engine& engine_;
  py::object host_;
  py::object write_;
  std::optional<GrpcGuard> guard_;
  std::optional<GrpcSession> session_;
};

}  // namespace

void bind_grpc_session(py::module_& module) {
  using Session = BoundSession;
  py::class_<Session>(module, "GrpcSession")
      .def(py::init<py::object, py::object, bool, bool, const SharedRegions*>(),
           py::keep_alive<1, 6>())
      .def("read_buffer", &Session::read_buffer)
      .def("receive", &Session::receive)
      .def("read", &Session::drive_call<&GrpcCall::read>)
      .def("write", &Session::drive_call<&GrpcCall::write, std::string_view>)
      .def("end", &Session::end)
      .def("on_inflated", &Session::drive_call<&GrpcCall::on_inflated, std::string_view>)
      .def("on_deflated", &Session::drive_call<&GrpcCall::on_deflated, std::string_view>)
      .def("pause_writing", &Session::drive<&GrpcSession::pause_writing>)
      .def("resume_writing", &Session::drive<&GrpcSession::resume_writing>)
      .def("drain", &Session::drive<&GrpcSession::drain>)
      .def("close", &Session::close);
}

}  // namespace pyruntime
