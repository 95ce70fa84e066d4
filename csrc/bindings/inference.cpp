// Inference calls for the frontends that are written in Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "bindings/bindings.h"
#include "bindings/embedded.h"
#include "codec/generate_codec.h"
#include "codec/grpc_framing.h"
#include "codec/json_codec.h"
#include "codec/proto_codec.h"
#include "codec/request_rules.h"
#include "core/connection_quota.h"
#include "engine/engine.h"
#include "frontend/grpc/metadata.h"
#include "frontend/infer_context.h"
#include "frontend/seldon_headers.h"
#include "frontend/shared_regions.h"

namespace py = pybind11;

namespace pyruntime {
namespace {

// An encoded reply, lent to Python without a copy.
struct Body {
  std::string bytes;
};

// One call, from its decoded request to its encoded replies. `response_` is the one in hand.
class Inference final : Caller, Flushable {
 public:
  Inference(py::object engine, DecodedRequest decoded, const SharedRegions* regions,
            Arrival arrival = {})
      : owner_(std::move(engine)),
        engine_(owner_.cast<Engine&>()),
        decoded_(std::move(decoded)),
        regions_(regions),
        arrival_(std::move(arrival)) {}
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference() { abandon(); }

  static std::unique_ptr<Inference> from_json(py::object owner, std::string model,
                                              std::string version, const py::bytearray& body,
                                              std::optional<std::size_t> header_length,
                                              const SharedRegions* regions, bool is_off_loop) {
    auto& engine = owner.cast<Engine&>();
    const Instant received = engine.tracer().now_if_on();
    const std::string_view bytes(PyByteArray_AS_STRING(body.ptr()), body.size());
    Storage heap;
    Storage& storage = is_off_loop ? heap : engine.pool();
    DecodedRequest decoded;
    try {
      decoded = without_gil_if(is_off_loop,
                               [&] { return decode_infer_json(bytes, header_length, storage); });
    } catch (const Error&) {
      // An unknown model outranks a bad body. A good one may be for a replaced version's sequence.
      (void)engine.find(model, version);
      throw;
    }
    decoded.model = std::move(model);
    decoded.version = std::move(version);
    return std::make_unique<Inference>(std::move(owner), std::move(decoded), regions,
                                       Arrival{Protocol::http, received});
  }

  static std::unique_ptr<Inference> from_generate(py::object owner, std::string model,
                                                  std::string version, const py::bytearray& body,
                                                  bool is_off_loop) {
    auto& engine = owner.cast<Engine&>();
    const Instant received = engine.tracer().now_if_on();
    const Signature signature = engine.find(model, version)->signature();  // it may be unloaded
    const std::string_view bytes(PyByteArray_AS_STRING(body.ptr()), body.size());
    Storage heap;
    Storage& storage = is_off_loop ? heap : engine.pool();
    DecodedRequest decoded =
        without_gil_if(is_off_loop, [&] { return decode_generate(bytes, signature, storage); });
    decoded.model = std::move(model);
    decoded.version = std::move(version);
    return std::make_unique<Inference>(std::move(owner), std::move(decoded), nullptr,
                                       Arrival{Protocol::http, received});
  }

  static std::unique_ptr<Inference> from_proto(py::object owner, std::string_view message,
                                               const CallMetadata& metadata,
                                               const SharedRegions* regions) {
    Storage& pool = owner.cast<Engine&>().pool();
    auto inference = std::make_unique<Inference>(
        std::move(owner), metadata.decode(copy_message(message, pool), pool), regions);
    inference->metadata_ = std::make_unique<CallMetadata>(metadata);
    return inference;
  }

  static std::unique_ptr<Inference> from_local(py::object owner, std::string model,
                                               std::string version, std::string id,
                                               const py::dict& parameters, const py::list& inputs,
                                               std::vector<std::string> outputs) {
    DecodedRequest decoded = local_request(std::move(id), parameters, inputs, std::move(outputs),
                                           owner.cast<Engine&>().pool());
    decoded.model = std::move(model);
    decoded.version = std::move(version);
    return std::make_unique<Inference>(std::move(owner), std::move(decoded), nullptr);
  }

  void forward(const py::iterable& headers) {
    invariant(!infer_context_);
    Parameters parameters;
    for (const py::handle header : headers) {
      auto [name, value] = header.cast<std::pair<std::string, std::string>>();
      add_parameter(parameters, std::move(name), std::move(value));
    }
    forward_headers(decoded_.request, parameters);
  }

  void take_over(Reservation& reservation) {
    decoded_.request.reservation = std::move(reservation);
  }

  void count_against(std::shared_ptr<ConnectionQuota> quota) { quota_ = std::move(quota); }
  bool is_in_the_way() { return unread_.is_in_the_way(); }

  void join_trace(std::string traceparent, std::string tracestate) {
    arrival_.traceparent = std::move(traceparent);
    arrival_.tracestate = std::move(tracestate);
  }

  void start_stream(py::object on_responses, std::optional<std::uint64_t> timeout_us,
                    const py::object& headers) {
    stream_ = std::make_unique<std::deque<Response>>();
    quota_ = std::make_shared<ConnectionQuota>(engine_.core().memory_limiter());
    start(std::move(on_responses), timeout_us, headers);
  }

  void start(py::object on_done, std::optional<std::uint64_t> timeout_us,
             const py::object& headers) {
    invariant(!infer_context_);
    decoded_.request.throttle = quota_;
    infer_context_ = std::make_unique<InferContext>(engine_, std::move(decoded_), regions_);
    if (!stream_) infer_context_->require_one_response();
    if (engine_.tracer().is_on()) infer_context_->arrival() = std::move(arrival_);
    if (metadata_) {
      metadata_->apply(*infer_context_, false);
    } else if (infer_context_->model().reads_headers() && !headers.is_none()) {
      infer_context_->give_headers(headers().cast<Headers>(), false);
    }
    const Instant deadline = timeout_us ? after(Engine::now(), microseconds(*timeout_us)) : never;
    call_ = infer_context_->submit(*this, 0, deadline);
    on_done_ = std::move(on_done);
    engine_.run_pass_soon();
  }

  py::list reply_headers() const {
    return byte_pairs(infer_context_ ? infer_context_->reply_headers() : Headers{});
  }

  bool next_response() {
    response_ = {};
    unread_.resize(unread_.bytes() - std::exchange(weight_in_hand_, 0));
    if (stream_->empty()) return false;
    response_ = std::move(stream_->front());
    stream_->pop_front();
    weight_in_hand_ = response_.weight();
    if (!response_.is_empty) infer_context_->prepare(response_);
    return true;
  }

  bool is_final() const { return response_.is_final; }
  bool is_empty() const { return response_.is_empty && response_.status.ok(); }

  void pause() { engine_.pause(call_); }

  void resume() {
    engine_.resume(call_);
    engine_.run_pass();
  }

  void cancel() {
    abandon();
    engine_.run_pass();
  }

  void close() {
    const bool has_news =
        call_ != 0 || stream_ || std::ranges::any_of(response_.outputs, is_pooled);
    abandon();
    response_ = {};
    unread_ = {};
    // A request that was refused is still here, and a traceback may keep us until a full GC.
    Request& unsent = infer_context_ ? infer_context_->request() : decoded_.request;
    unsent.inputs.clear();
    unsent.reservation = {};
    if (has_news) engine_.run_pass();
  }

  std::size_t printed_bytes() const {
    const ReplyFormat& format = infer_context_->format();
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
    body.bytes.reserve(small_reply_bytes);
    const std::optional<std::size_t> json_size = without_gil_if(is_off_loop, [&] {
      return encode_infer_json(header, infer_context_->format(), response_, body.bytes);
    });
    constexpr std::size_t longest_copied = 16 << 10;  // lending takes longer
    if (body.bytes.size() <= longest_copied)
      return py::make_tuple(py::bytes(body.bytes), json_size);
    return py::make_tuple(py::memoryview(py::cast(std::move(body))), json_size);
  }

  py::bytes generate_reply(bool is_off_loop) const {
    const ReplyHeader header = reply_header();
    std::string line;
    without_gil_if(is_off_loop, [&] { encode_generate(header, response_, line); });
    return line;
  }

  py::bytes proto_reply() const {
    const ReplyHeader header = reply_header();
    std::string message;
    encode_infer_proto(header, infer_context_->format(), response_, message);
    return message;
  }

  HeldPacket take_reply() { return local_reply(owner_, reply_header(), response_); }

 private:
  static bool is_pooled(const Tensor& tensor) { return tensor.data.arena() != nullptr; }

  ReplyHeader reply_header() const {
    invariant(infer_context_ && (stream_ || call_ == 0));
    if (!response_.status.ok()) throw Error(response_.status.code, response_.status.message);
    return infer_context_->header();
  }

  // Python hears when the turn ends, so that it never runs in the middle of the core's work.
  void on_response(std::uint64_t, Response response) override {
    if (response.is_final) call_ = 0;
    if (!unread_.model_quota()) unread_ = {infer_context_->model().model_quota(), quota_};
    unread_.resize(unread_.bytes() + response.weight());
    if (stream_) {
      stream_->push_back(std::move(response));
    } else {
      infer_context_->prepare(response);
      response_ = std::move(response);
    }
    engine_.flush_later(*this);
  }

  void flush() override {
    // The call may destroy `this`.
    const py::object on_done = call_ == 0 ? std::move(on_done_) : py::object(on_done_);
    guarded(on_done, [&] { on_done(); });
  }

  void abandon() {
    if (call_ != 0) engine_.cancel(std::exchange(call_, 0));
    engine_.withdraw(*this);
    on_done_ = {};
    if (stream_) stream_->clear();
  }

  py::object owner_;  // keeps the engine, and so the pool, for as long as the leases below
  Engine& engine_;
  DecodedRequest decoded_;                  // until `start`
  const SharedRegions* regions_;            // likewise; our caller keeps it alive
  Arrival arrival_;                         // likewise
  std::unique_ptr<CallMetadata> metadata_;  // likewise; null over HTTP
  std::unique_ptr<InferContext> infer_context_;
  Response response_;
  std::unique_ptr<std::deque<Response>> stream_;  // the responses after it
  UnreadAnswer unread_;                           // for both
  std::shared_ptr<ConnectionQuota> quota_;        // may be null
  std::size_t weight_in_hand_ = 0;
  py::object on_done_;
  CallId call_ = 0;
};

}  // namespace

void bind_inference(py::module_& module) {
  py::class_<Body>(module, "_Body", py::buffer_protocol()).def_buffer([](const Body& body) {
    return py::buffer_info(reinterpret_cast<const std::uint8_t*>(body.bytes.data()),
                           static_cast<py::ssize_t>(body.bytes.size()));
  });

  py::class_<Inference>(module, "Inference")
      .def_static("from_json", &Inference::from_json)
      .def_static("from_proto", &Inference::from_proto)
      .def_static("from_generate", &Inference::from_generate)
      .def_static("from_local", &Inference::from_local)
      .def("forward_headers", &Inference::forward)
      .def("take_over", &Inference::take_over)
      .def("count_against", &Inference::count_against, py::keep_alive<1, 2>())
      .def("is_in_the_way", &Inference::is_in_the_way)
      .def("join_trace", &Inference::join_trace)
      .def("start", &Inference::start)
      .def("start_stream", &Inference::start_stream)
      .def("reply_headers", &Inference::reply_headers)
      .def("next_response", &Inference::next_response)
      .def_property_readonly("is_final", &Inference::is_final)
      .def_property_readonly("is_empty", &Inference::is_empty)
      .def("pause", &Inference::pause)
      .def("resume", &Inference::resume)
      .def("cancel", &Inference::cancel)
      .def("close", &Inference::close)
      .def("printed_bytes", &Inference::printed_bytes)
      .def("json_reply", &Inference::json_reply)
      .def("generate_reply", &Inference::generate_reply)
      .def("take_reply", &Inference::take_reply)
      .def("proto_reply", &Inference::proto_reply);

  module.def("choose_model", [](std::string_view header, std::string_view model) {
    return lossy_str(choose_model(header, model));
  });
  module.def("grpc_status", [](Code code, std::string_view message) {
    return py::make_tuple(grpc_code(code), lossy_str(shorten_status(message)));
  });
  module.attr("SMALLEST_POOLED_TENSOR") = smallest_pooled_tensor;
  module.attr("MAX_GRPC_MESSAGE_BYTES") = max_grpc_message_bytes;

#ifdef PYRUNTIME_HAS_NGHTTP2
  bind_grpc_session(module);
#endif
}

}  // namespace pyruntime
