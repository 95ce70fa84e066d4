// Joins HTTP sessions to pyruntime/frontends/http/connection.py, and lends Python's routes the
// inference call.

#include <optional>
#include <utility>

#include "bindings/bindings.h"
#include "bindings/lent_bytes.h"
#include "frontend/http/session.h"
#include "frontend/shared_regions.h"
#include "pool/owned_bytes.h"

namespace pyruntime {
namespace {

// From a `Reply` of pyruntime/frontends/http/messages.py.
HttpReply reply_of(const py::handle& reply) {
  HttpReply native{reply.attr("status").cast<int>(), reply.attr("headers").cast<std::string>()};
  BufferRef body = borrow(reply.attr("body"));
  if (body.size() <= max_copied_body_bytes) {
    native.body = body.view();
  } else {
    native.tail.push_back(std::move(body));
  }
  return native;
}

// A `Reply`'s status, body and headers, and then the coding that it has yet to be given.
py::tuple reply_fields(HttpReply reply) {
  return py::make_tuple(reply.status, lend(owned_bytes(std::move(reply.body))),
                        py::bytes(reply.headers), py::bytes(reply.coding));
}

// A `Request`'s method, URL and headers, and the earlier values of those that are repeated.
py::tuple request_fields(const HttpHead& head) {
  const py::dict headers;
  py::list replaced;
  head.for_each([&](std::string_view name, std::string_view value) {
    const py::bytes key(to_lower(name));
    if (headers.contains(key)) replaced.append(py::make_tuple(key, headers[key]));
    headers[key] = py::bytes(value);
  });
  return py::make_tuple(py::bytes(head.method()), py::bytes(head.url()), headers, replaced);
}

const SharedRegions* regions_of(const py::object& regions) {
  return regions.is_none() ? nullptr : regions.cast<SharedRegions*>();
}

// A session, and the Python connection that is its transport.
class BoundHttpSession final : public HttpTransport {
 public:
  BoundHttpSession(py::object engine, std::shared_ptr<HttpEndpoint> endpoint)
      : engine_(engine.cast<Engine&>()),
        owner_(std::move(engine)),
        endpoint_(std::move(endpoint)) {}
  BoundHttpSession(const BoundHttpSession&) = delete;
  BoundHttpSession& operator=(const BoundHttpSession&) = delete;
  ~BoundHttpSession() { session_.reset(); }  // before the engine

  void open(py::object connection, py::object regions, std::optional<double> read_s,
            std::optional<double> idle_s) {
    const auto limit = [](std::optional<double> seconds) {
      constexpr double longest = 1e9;
      if (seconds.value_or(longest) >= longest) return Duration::max();
      return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(*seconds));
    };
    connection_ = std::move(connection);
    regions_ = std::move(regions);
    write_ = connection_.attr("transport").attr("write");
    is_closing_ = connection_.attr("transport").attr("is_closing");
    session_.emplace(engine_, *this, *endpoint_, regions_of(regions_),
                     HttpTimeLimits{limit(read_s), limit(idle_s)});
    if (read_s || idle_s) engine_.run_pass();
  }

  void close() {
    session_.reset();
    connection_ = write_ = is_closing_ = py::none();
    engine_.run_pass();
  }

  py::object get_buffer(py::handle /*size_hint*/) const {
    if (!session_) return shared_view_;
    const std::span<std::byte> buffer = session_->read_buffer();
    return buffer.data() == shared_.data() ? shared_view_ : view_of(buffer);
  }

  void buffer_updated(std::size_t count) {
    if (!session_) return;
    session_->receive(count);
    engine_.run_pass_soon(this);
  }

  bool on_eof(bool cannot_wait) {
    const bool stays_open = session_ && session_->on_eof(cannot_wait);
    engine_.run_pass();
    return stays_open;
  }

  // Returns whether the client is behind.
  bool respond(const py::handle& reply, bool has_more, std::string_view url) {
    if (!session_) return true;
    session_->respond(reply_of(reply), has_more, url);
    const bool is_backed_up = session_->is_backed_up();
    if (!has_more || is_backed_up) engine_.run_pass();
    return is_backed_up;
  }

  void set_socket_full(bool is_full) {
    if (session_) session_->set_socket_full(is_full);
  }

  template <auto method>
  void drive() {
    if (!session_) return;
    (*session_.*method)();
    engine_.run_pass();
  }

 private:
  static py::object view_of(std::span<std::byte> buffer) {
    return py::memoryview::from_memory(buffer.data(), std::ssize(buffer));
  }

  // Runs Python for the session. An exception is logged, and ends the connection.
  template <typename Work>
  void attempt(Work work) {
    if (!guarded(connection_, work)) guarded(connection_, [&] { connection_.attr("abort")(); });
  }
  void notify(const char* method, const auto&... arguments) {
    attempt([&] { connection_.attr(method)(arguments...); });
  }
  template <typename Answer>
  Answer ask(const char* method, const auto&... arguments) {
    Answer answer{};
    attempt([&] { answer = connection_.attr(method)(arguments...).template cast<Answer>(); });
    return answer;
  }

  std::optional<HttpReply> refusal(const HttpHead& head) override {
    std::optional<HttpReply> refusal =
        error_reply(500, "the request's access could not be checked");
    attempt([&] {
      const py::object reply = connection_.attr("refusal")(*request_fields(head));
      refusal = reply.is_none() ? std::nullopt : std::optional(reply_of(reply));
    });
    return refusal;
  }
  bool forwards(std::string_view name) override { return ask<bool>("forwards", name); }
  void serve(HttpRequest request) override {
    attempt([&] {
      connection_.attr("serve")(request_fields(request.head), lend(std::move(request.body)),
                                byte_pairs(request.forwarded), std::move(request.reservation));
    });
  }
  void compress(HttpReply reply) override {
    attempt([&] { connection_.attr("compress")(*reply_fields(std::move(reply))); });
  }
  void resume_stream() override { notify("resume_stream"); }
  bool has_stream_blocked_others() override { return ask<bool>("has_stream_blocked_others"); }

  // The socket's own methods are called, so that no Python code runs.
  void send(const py::object& bytes) {
    if (is_closing_().ptr() != Py_True) write_(bytes);
  }
  void write(std::string_view first, std::string_view second) override {
    attempt([&] {
      const py::bytes joined(nullptr, first.size() + second.size());
      char* target = PyBytes_AS_STRING(joined.ptr());
      second.copy(target + first.copy(target, first.size()), second.size());
      send(joined);
    });
  }
  void write(BufferRef bytes) override {
    attempt([&] { send(lend(std::move(bytes))); });
  }
  std::size_t undelivered_bytes() override { return ask<std::size_t>("undelivered_bytes"); }
  void want_input(bool wants_input) override { notify("want_input", wants_input); }
  void discard_input() override { notify("discard_input"); }
  bool count_bulk(std::size_t bytes) override { return ask<bool>("count_bulk", bytes); }
  void resume_soon() override { notify("resume_soon"); }
  void finish() override { notify("finish"); }
  void abort() override { notify("abort"); }

  Engine& engine_;
  py::object owner_;  // keeps the engine for as long as the session
  std::shared_ptr<HttpEndpoint> endpoint_;
  std::span<std::byte> shared_ = HttpSession::shared_buffer();
  py::object shared_view_ = view_of(shared_);
  py::object connection_;
  py::object regions_;
  py::object write_;
  py::object is_closing_;
  std::optional<HttpSession> session_;  // from `open` until `close`
};

// The inference call of a request that Python has routed.
class BoundHttpInfer final : HttpInferCall::Owner {
 public:
  // `request` is a `Request` of pyruntime/frontends/http/messages.py.
  BoundHttpInfer(py::object engine, const py::object& request, std::string model,
                 std::string version)
      : engine_(engine.cast<Engine&>()),
        owner_(std::move(engine)),
        regions_(request.attr("regions")),
        request_{.head = {},
                 .body = borrow(request.attr("body")),
                 .reservation = std::move(request.attr("reservation").cast<Reservation&>()),
                 .forwarded = request.attr("forwarded").cast<Headers>()} {
    for (const auto& [name, value] : request.attr("all_headers")().cast<Headers>()) {
      request_.head.add(name, value);
    }
    HttpInferCall::Owner& owner = *this;
    call_ = std::make_shared<HttpInferCall>(engine_, owner, request_,
                                            ModelInUrl{std::move(model), std::move(version)},
                                            regions_of(regions_));
  }
  BoundHttpInfer(const BoundHttpInfer&) = delete;
  BoundHttpInfer& operator=(const BoundHttpInfer&) = delete;
  ~BoundHttpInfer() {
    if (call_) call_->cancel();
  }

  void start(py::object on_reply) {
    if (!call_ || on_reply_) throw py::value_error("the call has already been started");
    on_reply_ = std::move(on_reply);
    call_->start();
    engine_.run_pass_soon();
  }

  void cancel() {
    if (call_) std::exchange(call_, nullptr)->cancel();
    on_reply_ = {};
    engine_.run_pass();
  }

 private:
  void on_reply(HttpReply reply) override {
    const std::shared_ptr<HttpInferCall> ended = std::move(call_);
    const py::object callback = std::move(on_reply_);  // it may destroy `this`
    guarded(callback, [&] { callback(*reply_fields(std::move(reply))); });
  }
  bool takes_tail() const override { return false; }

  Engine& engine_;
  py::object owner_;
  py::object regions_;
  HttpRequest request_;
  std::shared_ptr<HttpInferCall> call_;
  py::object on_reply_;
};

}  // namespace

void bind_http(py::module_& module) {
  py::class_<LentBytes>(module, "_LentBytes", py::buffer_protocol())
      .def_buffer([](const LentBytes& self) {
        return py::buffer_info(reinterpret_cast<const std::uint8_t*>(self.bytes.data()),
                               static_cast<py::ssize_t>(self.bytes.size()));
      });

  py::class_<HttpEndpoint, std::shared_ptr<HttpEndpoint>>(module, "HttpEndpoint")
      .def(py::init<std::size_t, bool, bool, bool, bool, std::vector<std::string>, bool,
                    std::map<int, std::string>>(),
           py::kw_only(), "max_body_bytes"_a, "is_encrypted"_a, "serves_inference"_a,
           "forwards_headers"_a, "checks_origin"_a, "secret_names"_a, "restricts_inference"_a,
           "phrases"_a);

  py::class_<BoundHttpSession>(module, "HttpSession")
      .def(py::init<py::object, std::shared_ptr<HttpEndpoint>>())
      .def("open", &BoundHttpSession::open)
      .def("close", &BoundHttpSession::close)
      .def("get_buffer", &BoundHttpSession::get_buffer)
      .def("buffer_updated", &BoundHttpSession::buffer_updated)
      .def("on_eof", &BoundHttpSession::on_eof)
      .def("respond", &BoundHttpSession::respond)
      .def("set_socket_full", &BoundHttpSession::set_socket_full)
      .def("resume", &BoundHttpSession::drive<&HttpSession::resume>)
      .def("drain", &BoundHttpSession::drive<&HttpSession::drain>);

  py::class_<BoundHttpInfer>(module, "HttpInfer")
      .def(py::init<py::object, const py::object&, std::string, std::string>())
      .def("start", &BoundHttpInfer::start)
      .def("cancel", &BoundHttpInfer::cancel);

  module.def("admit_http_body", &admit_http_body);
  module.def("http_status", &http_status);
  module.def("json_size_of", &json_size_of);
  module.def("preferred_coding",
             [](std::string_view accepted) { return py::bytes(preferred_coding(accepted)); });
}

}  // namespace pyruntime
