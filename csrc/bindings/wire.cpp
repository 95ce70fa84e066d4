// Inference calls for the frontends that are written in Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "bindings/bindings.h"
#include "engine/engine.h"
#include "wire/exchange.h"
#include "wire/grpc_framing.h"
#include "wire/json_codec.h"
#include "wire/proto_codec.h"

namespace py = pybind11;

namespace pyruntime {
namespace {

// An encoded reply, lent to Python without a copy.
struct Body {
  std::string bytes;
};

// Lets other threads run, on a thread that is not the loop's.
template <typename Work>
auto without_gil_if(bool is_off_loop, Work work) {
  if (!is_off_loop) return work();
  const py::gil_scoped_release unlocked;
  return work();
}

// One call, from its decoded request to its encoded reply.
class Inference final : Caller, Flushable {
 public:
  Inference(py::object engine, DecodedRequest decoded)
      : owner_(std::move(engine)), engine_(owner_.cast<Engine&>()), decoded_(std::move(decoded)) {}
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference() { abandon(); }

  static std::unique_ptr<Inference> from_json(py::object owner, std::string model,
                                              std::string version, const py::bytearray& body,
                                              std::optional<std::size_t> header_length,
                                              bool is_off_loop) {
    auto& engine = owner.cast<Engine&>();
    (void)engine.find(model, version);  // an unknown model outranks a bad body
    const std::string_view bytes(PyByteArray_AS_STRING(body.ptr()), body.size());
    Storage heap;
    Storage& storage = is_off_loop ? heap : engine.pool();
    DecodedRequest decoded = without_gil_if(
        is_off_loop, [&] { return decode_infer_json(bytes, header_length, storage); });
    decoded.model = std::move(model);
    decoded.version = std::move(version);
    return std::make_unique<Inference>(std::move(owner), std::move(decoded));
  }

  static std::unique_ptr<Inference> from_proto(py::object owner, std::string_view message) {
    Storage& pool = owner.cast<Engine&>().pool();
    Lease copy = allocate_message(message.size(), pool);
    message.copy(reinterpret_cast<char*>(copy.data()), message.size());
    return std::make_unique<Inference>(std::move(owner), decode_infer_proto(std::move(copy), pool));
  }

  void start(py::object on_done, std::optional<std::uint64_t> timeout_us) {
    invariant(!exchange_);
    exchange_.emplace(engine_, std::move(decoded_));
    const Instant deadline = timeout_us ? after(Engine::now(), microseconds(*timeout_us)) : never;
    call_ = exchange_->submit(*this, 0, deadline);
    on_done_ = std::move(on_done);
    engine_.turn();
  }

  void close() {
    const bool has_news = call_ != 0 || std::ranges::any_of(response_.outputs, is_pooled);
    abandon();
    response_ = {};
    if (has_news) engine_.turn();
  }

  std::size_t printed_bytes() const {
    const ReplyFormat& format = exchange_->format();
    std::size_t total = 0;
    for (const Tensor& output : response_.outputs) {
      if (!format.is_all_binary && std::ranges::count(format.binary_outputs, output.name) == 0) {
        total += output.data.size();
      }
    }
    return total;
  }

  py::tuple json_reply(bool is_off_loop) const {
    const ReplyHeader header = reply_header();
    Body body;
    const std::optional<std::size_t> json_size = without_gil_if(is_off_loop, [&] {
      return encode_infer_json(header, exchange_->format(), response_, body.bytes);
    });
    return py::make_tuple(py::memoryview(py::cast(std::move(body))), json_size);
  }

  py::bytes proto_reply() const {
    const ReplyHeader header = reply_header();
    std::string message;
    encode_infer_proto(header, exchange_->format(), response_, message);
    return message;
  }

 private:
  static bool is_pooled(const Tensor& tensor) { return tensor.data.arena() != nullptr; }

  ReplyHeader reply_header() const {
    invariant(exchange_ && call_ == 0);
    if (!response_.status.ok()) throw Error(response_.status.code, response_.status.message);
    return exchange_->header();
  }

  // Python hears when the turn ends, so that it never runs in the middle of the core's work.
  void on_response(std::uint64_t, Response response) override {
    call_ = 0;
    exchange_->prepare(response);
    response_ = std::move(response);
    is_flush_due_ = true;
    engine_.flush_later(*this);
  }

  void flush() override {
    is_flush_due_ = false;
    const py::object on_done = std::move(on_done_);  // the call may destroy `this`
    try {
      on_done();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable(on_done);
    }
  }

  void abandon() {
    if (call_ != 0) engine_.cancel(std::exchange(call_, 0));
    if (std::exchange(is_flush_due_, false)) engine_.withdraw(*this);
    on_done_ = {};
  }

  py::object owner_;  // keeps the engine, and so the pool, for as long as the leases below
  Engine& engine_;
  DecodedRequest decoded_;  // until `start`
  std::optional<Exchange> exchange_;
  Response response_;
  py::object on_done_;
  CallId call_ = 0;
  bool is_flush_due_ = false;
};

}  // namespace

void bind_wire(py::module_& module) {
  py::class_<Body>(module, "_Body", py::buffer_protocol()).def_buffer([](const Body& body) {
    return py::buffer_info(reinterpret_cast<const std::uint8_t*>(body.bytes.data()),
                           static_cast<py::ssize_t>(body.bytes.size()));
  });

  py::class_<Inference>(module, "Inference")
      .def_static("from_json", &Inference::from_json)
      .def_static("from_proto", &Inference::from_proto)
      .def("start", &Inference::start)
      .def("close", &Inference::close)
      .def("printed_bytes", &Inference::printed_bytes)
      .def("json_reply", &Inference::json_reply)
      .def("proto_reply", &Inference::proto_reply);

  module.def("grpc_status", [](Code code, std::string_view message) {
    return py::make_tuple(grpc_code(code), lossy_str(shorten_status(message)));
  });
  module.attr("MAX_GRPC_MESSAGE_BYTES") = max_grpc_message_bytes;

#ifdef PYRUNTIME_HAS_NGHTTP2
  bind_grpc_session(module);
#endif
}

}  // namespace pyruntime
