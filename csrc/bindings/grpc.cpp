// Joins the sessions of the two gRPC transports to pyruntime/frontends/grpc/transport.py.

#include <optional>
#include <utility>

#include "bindings/bindings.h"
#include "bindings/lent_bytes.h"
#include "frontend/grpc/grpcio_session.h"
#include "frontend/grpc/session.h"
#include "frontend/shared_regions.h"

namespace pyruntime {
namespace {

// From a `GrpcGuard` of pyruntime/frontends/access_keys.py, or None.
std::optional<GrpcGuard> guard_of(const py::object& guard) {
  if (guard.is_none()) return std::nullopt;
  GrpcGuard bound;
  for (const py::handle name : guard.attr("secret_names")) {
    bound.secret_names.insert(name.cast<std::string>());
  }
  read(guard, "restricts_inference", bound.restricts_inference);
  bound.refusal = [ask = py::object(guard.attr("refusal"))](std::string_view path,
                                                            const GrpcGuard::Secrets& secrets) {
    std::string refusal = "the call's keys could not be checked; see the server's log";
    guarded(ask, [&] {
      const py::dict given;
      for (const auto& [name, value] : secrets) given[py::bytes(name)] = py::bytes(value);
      refusal = ask(lossy_str(path), given).cast<std::string>();
    });
    return refusal;
  };
  return bound;
}

// A session, and the Python object that is its transport.
template <typename Session>
class BoundSession final : public GrpcTransport {
 public:
  BoundSession(py::object owner, py::object transport)
      : engine(owner.cast<Engine&>()),
        owner_(std::move(owner)),
        transport_(std::move(transport)),
        regions_(transport_.attr("regions")),
        guard_(guard_of(transport_.attr("guard"))) {}
  BoundSession(const BoundSession&) = delete;
  BoundSession& operator=(const BoundSession&) = delete;
  ~BoundSession() { session.reset(); }  // before the engine

  GrpcSettings settings() const {
    return {.forwards_metadata = !transport_.attr("forward_pattern").is_none(),
            .regions = regions_.is_none() ? nullptr : regions_.cast<SharedRegions*>(),
            .guard = guard_ ? &*guard_ : nullptr};
  }

  // Calls the session, and lets the engine act on what it did.
  template <auto method, typename... Arguments>
  void drive(const Arguments&... arguments) {
    if (!session) return;
    (*session.*method)(arguments...);
    engine.run_pass();
  }

  // The same for one of its calls, unless the client has left that call.
  template <auto method, typename... Arguments>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): some methods keep theirs
  void drive_call(StreamId id, Arguments... arguments) {
    GrpcCall* call = session ? session->find(id) : nullptr;
    if (call == nullptr) return;
    (call->*method)(std::move(arguments)...);
    engine.run_pass();
  }

  template <auto method>
  void give_call(StreamId id, const py::buffer& message) {
    drive_call<method>(id, borrow(message));
  }

  void end(StreamId id, Code code, std::string message) {
    drive_call<&GrpcCall::end>(id, Status{code, std::move(message)});
  }

  void close() {
    session.reset();
    transport_ = py::none();
    engine.run_pass();
  }

  Session& open_session() {
    if (!session) throw py::value_error("the session is closed");
    return *session;
  }

  // Calls a method of the transport, and returns whether it returned True.
  bool notify(const auto& method, const auto&... arguments) {
    bool is_true = false;
    guarded(transport_, [&] { is_true = transport_.attr(method)(arguments...).ptr() == Py_True; });
    return is_true;
  }

  Engine& engine;
  std::optional<Session> session;  // until `close`

 private:
  bool on_open(StreamId call, std::string_view path, std::string_view model) override {
    return notify("on_open", call, lossy_str(path), lossy_str(model));
  }
  void on_message(StreamId call, std::optional<std::string_view> message) override {
    notify("on_message", call, message ? py::object(py::bytes(*message)) : py::none());
  }
  void on_close(StreamId call) override { notify("on_close", call); }
  void inflate(StreamId call, std::string_view encoding, BufferRef message) override {
    notify("inflate", call, encoding, lend(std::move(message)));
  }
  void deflate(StreamId call, std::string_view encoding, std::vector<BufferRef> pieces) override {
    py::list lent;
    for (BufferRef& piece : pieces) lent.append(lend(std::move(piece)));
    notify("deflate", call, encoding, lent);
  }
  bool forwards(std::string_view name) override { return notify("forwards", lossy_str(name)); }
  void write(std::string_view bytes) override { notify(write_name_, py::bytes(bytes)); }
  bool count_bulk(std::size_t bytes) override { return notify("count_bulk", bytes); }
  void finish() override { notify("finish"); }
  void abort() override { notify("abort"); }

  py::object owner_;  // keeps the engine for as long as the session
  py::object transport_;
  py::object regions_;
  // Interned, so that Python's method cache finds it: this call is on every request's path.
  py::object write_name_ = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("write"));
  std::optional<GrpcGuard> guard_;
};

// Binds the methods that the two sessions share.
template <typename Session>
py::class_<BoundSession<Session>> bind_session(py::module_& module, const char* name) {
  using Bound = BoundSession<Session>;
  return py::class_<Bound>(module, name)
      .def("read", &Bound::template drive_call<&GrpcCall::read>)
      .def("write", &Bound::template drive_call<&GrpcCall::write, std::string_view>)
      .def("end", &Bound::end)
      .def("drain", &Bound::template drive<&Session::drain>)
      .def("close", &Bound::close);
}

py::tuple grpc_status(Code code, std::string_view message) {
  return py::make_tuple(grpc_code(code), lossy_str(shorten_status(message)));
}

void bind_grpcio_session(py::module_& module) {
  using Bound = BoundSession<GrpcioSession>;
  bind_session<GrpcioSession>(module, "GrpcioSession")
      .def(py::init(
          [](py::object engine, py::object transport, std::shared_ptr<ConnectionQuota> quota) {
            auto bound = std::make_unique<Bound>(std::move(engine), std::move(transport));
            bound->session.emplace(bound->engine, *bound, bound->settings(), std::move(quota),
                                   [&self = *bound] { self.notify("on_change"); });
            return bound;
          }))
      .def("start", [](Bound& self, const Headers& headers) { self.open_session().start(headers); })
      .def("receive",
           [](Bound& self, std::optional<std::string_view> message, bool is_last) {
             self.open_session().receive(message, is_last);
             self.engine.run_pass_soon();
           })
      .def("wants_message", [](Bound& self) { return self.open_session().wants_message(); })
      .def("next_message",
           [](Bound& self) -> std::optional<py::bytes> {
             std::optional<py::bytes> message(self.open_session().next_message());
             if (message) self.engine.run_pass();  // which arms the stall timer
             return message;
           })
      .def("on_written", &Bound::drive<&GrpcioSession::on_written>)
      .def("reply_headers",
           [](Bound& self) { return byte_pairs(self.open_session().call().reply_headers()); })
      .def("status", [](Bound& self) -> std::optional<py::tuple> {
        const std::optional<Status>& status = self.open_session().call().status();
        if (!status) return std::nullopt;
        return grpc_status(status->code, status->message);
      });
}

#ifdef PYRUNTIME_HAS_NGHTTP2
// From a `KeepaliveOptions` of `pyruntime.options`.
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

void bind_native_session(py::module_& module) {
  using Bound = BoundSession<GrpcSession>;
  bind_session<GrpcSession>(module, "GrpcSession")
      .def(py::init([](py::object engine, py::object transport, bool compresses, bool is_encrypted,
                       const py::object& keepalive) {
        auto bound = std::make_unique<Bound>(std::move(engine), std::move(transport));
        GrpcSettings settings = bound->settings();
        settings.compresses = compresses;
        settings.is_encrypted = is_encrypted;
        settings.keepalive = keepalive_of(keepalive);
        bound->session.emplace(bound->engine, *bound, settings);
        return bound;
      }))
      .def("read_buffer",
           [](Bound& self) {
             const std::span<std::byte> buffer = self.open_session().read_buffer();
             return py::memoryview::from_memory(buffer.data(), std::ssize(buffer));
           })
      .def("receive",
           [](Bound& self, std::size_t count) {
             if (!self.session) return false;
             self.session->receive(count);
             self.engine.run_pass_soon(&self);
             return self.session && self.session->is_in_large_frame();
           })
      .def("on_inflated", &Bound::give_call<&GrpcCall::on_inflated>)
      .def("on_deflated", &Bound::give_call<&GrpcCall::on_deflated>)
      .def("awaits_bulk_turn",
           [](Bound& self) { return self.session && self.session->awaits_bulk_turn(); })
      .def("resume_bulk", &Bound::drive<&GrpcSession::resume_bulk>)
      .def("pause_writing", &Bound::drive<&GrpcSession::pause_writing>)
      .def("resume_writing", &Bound::drive<&GrpcSession::resume_writing>);
}
#endif

}  // namespace

void bind_grpc(py::module_& module) {
  module.def("grpc_status", &grpc_status);
  module.attr("MAX_GRPC_MESSAGE_BYTES") = max_grpc_message_bytes;
  bind_grpcio_session(module);
#ifdef PYRUNTIME_HAS_NGHTTP2
  bind_native_session(module);
#endif
}

}  // namespace pyruntime
