// `_core.Inference`, through which the HTTP frontend and an embedded server run a request.

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "bindings/embedded.h"
#include "bindings/packets.h"
#include "codec/infer.h"
#include "codec/request_rules.h"
#include "core/connection_quota.h"
#include "frontend/infer_context.h"
#include "frontend/seldon_headers.h"
#include "frontend/shared_regions.h"
#include "frontend/simple_http_request.h"

namespace pyruntime {
namespace {

// An encoded reply, lent to Python without a copy.
struct Body {
  std::string bytes;
};

// One call, from its decoded request to its encoded replies. `response_` is the current one.
class Inference final : Caller, Flushable {
 public:
  Inference(py::object owner, Engine& engine, std::string&& model, std::string&& version,
            DecodedRequest&& decoded, const SharedRegions* regions = nullptr, Arrival arrival = {})
      : owner_(std::move(owner)),
        engine_(engine),
        decoded_(std::move(decoded)),
        regions_(regions),
        arrival_(std::move(arrival)) {
    decoded_.model = std::move(model);
    decoded_.version = std::move(version);
  }
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference() { abandon(); }

  // `regions` is cast here, because pybind11 takes a microsecond to convert None.
  static std::unique_ptr<Inference> from_json(py::object owner, std::string model,
                                              std::string version, const py::bytearray& body,
                                              std::optional<std::size_t> header_length,
                                              py::handle regions, bool is_off_loop) {
    auto& engine = owner.cast<Engine&>();
    const Instant received = engine.tracer().now_if_on();
    const std::string_view bytes(PyByteArray_AS_STRING(body.ptr()), body.size());
    DecodedRequest decoded;
    try {
      decoded = with_storage(engine, is_off_loop, [&](Storage& to) {
        return decode_infer_json(bytes, header_length, to);
      });
    } catch (const Error&) {
      // An unknown model outranks a bad body. A good one may be for a replaced version's sequence.
      (void)engine.look_up(model, version);
      throw;
    }
    return std::make_unique<Inference>(std::move(owner), engine, std::move(model),
                                       std::move(version), std::move(decoded),
                                       regions.is_none() ? nullptr : regions.cast<SharedRegions*>(),
                                       Arrival{Protocol::http, received});
  }

  static std::unique_ptr<Inference> from_generate(py::object owner, std::string model,
                                                  std::string version, const py::bytearray& body,
                                                  bool is_off_loop) {
    auto& engine = owner.cast<Engine&>();
    const Instant received = engine.tracer().now_if_on();
    const Signature signature = engine.look_up(model, version)->signature();  // it may be unloaded
    const std::string_view bytes(PyByteArray_AS_STRING(body.ptr()), body.size());
    DecodedRequest decoded = with_storage(
        engine, is_off_loop, [&](Storage& to) { return decode_generate(bytes, signature, to); });
    return std::make_unique<Inference>(std::move(owner), engine, std::move(model),
                                       std::move(version), std::move(decoded), nullptr,
                                       Arrival{Protocol::http, received});
  }

  static std::unique_ptr<Inference> from_local(py::object owner, std::string model,
                                               std::string version, std::string id,
                                               const py::dict& parameters, const py::list& inputs,
                                               std::vector<std::string> outputs) {
    auto& engine = owner.cast<Engine&>();
    DecodedRequest decoded =
        local_request(std::move(id), parameters, inputs, std::move(outputs), engine.pool());
    return std::make_unique<Inference>(std::move(owner), engine, std::move(model),
                                       std::move(version), std::move(decoded));
  }

  void forward(Headers headers) {
    invariant(!infer_context_);
    forward_header_pairs(decoded_.request, std::move(headers));
  }

  void take_over(Reservation& reservation) {
    decoded_.request.reservation = std::move(reservation);
  }

  bool has_blocked_others() { return unread_.has_blocked_others(); }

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
    is_refused_ = true;  // until it has been submitted
    decoded_.request.throttle = quota_;
    infer_context_ = std::make_unique<InferContext>(engine_, std::move(decoded_), regions_);
    if (!stream_) infer_context_->require_one_response();
    if (engine_.tracer().is_on()) infer_context_->arrival() = std::move(arrival_);
    if (infer_context_->model().reads_headers()) {
      infer_context_->give_headers(headers().cast<Headers>(), false);
    }
    const Instant deadline = timeout_us ? after(Engine::now(), microseconds(*timeout_us)) : never;
    call_ = infer_context_->submit(*this, 0, deadline);
    is_refused_ = false;
    on_done_ = std::move(on_done);
    engine_.run_pass_soon();
  }

  py::list reply_headers() const {
    return byte_pairs(infer_context_ ? infer_context_->reply_headers() : Headers{});
  }

  bool next_response() {
    response_ = {};
    unread_.resize(unread_.bytes() - std::exchange(current_weight_, 0));
    if (stream_->empty()) return false;
    response_ = std::move(stream_->front());
    stream_->pop_front();
    current_weight_ = response_.weight();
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
    // A refusal may have ended a sequence, which a shutdown could be waiting for.
    const bool needs_pass =
        call_ != 0 || is_refused_ || stream_ || std::ranges::any_of(response_.outputs, is_pooled);
    abandon();
    response_ = {};
    unread_ = {};
    // A request that was refused is still here, and a traceback may keep us until a full GC.
    Request& unsent = infer_context_ ? infer_context_->request() : decoded_.request;
    unsent.inputs.clear();
    unsent.reservation = {};
    if (needs_pass) engine_.run_pass();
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

  // `json_reply` and `close` in one call, or None if it would print more than `max_printed_bytes`.
  py::object take_json_reply(std::size_t max_printed_bytes) {
    if (printed_bytes() > max_printed_bytes) return py::none();
    py::tuple reply = json_reply(false);
    close();
    return reply;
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

  HeldPacket take_reply() {
    const ReplyHeader header = reply_header();
    auto context = std::make_shared<Context>();
    context->id = header.id;
    return {owner_,
            {.context = std::move(context),
             .tensors = std::exchange(response_.outputs, {}),
             .parameters = std::exchange(response_.parameters, {}),
             .model = std::string(header.model),
             .version = header.version}};
  }

 private:
  static bool is_pooled(const Tensor& tensor) { return tensor.data.arena() != nullptr; }

  ReplyHeader reply_header() const {
    invariant(infer_context_ && (stream_ || call_ == 0));
    if (!response_.status.ok()) throw Error(response_.status.code, response_.status.message);
    return infer_context_->header();
  }

  // Python hears when the pass ends, so that it never runs in the middle of the core's work.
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

  py::object owner_;  // keeps the engine, and so the pool, for as long as the tensors below
  Engine& engine_;
  DecodedRequest decoded_;        // until `start`
  const SharedRegions* regions_;  // likewise; our caller keeps it alive
  Arrival arrival_;               // likewise
  std::unique_ptr<InferContext> infer_context_;
  Response response_;
  std::unique_ptr<std::deque<Response>> stream_;  // the responses after it
  UnreadResponse unread_;                         // for both
  std::shared_ptr<ConnectionQuota> quota_;        // null unless it is a stream
  std::size_t current_weight_ = 0;
  py::object on_done_;
  CallId call_ = 0;
  bool is_refused_ = false;
};

}  // namespace

void bind_inference(py::module_& module) {
  py::class_<Body>(module, "_Body", py::buffer_protocol()).def_buffer([](const Body& body) {
    return py::buffer_info(reinterpret_cast<const std::uint8_t*>(body.bytes.data()),
                           static_cast<py::ssize_t>(body.bytes.size()));
  });

  py::class_<Inference>(module, "Inference")
      .def_static("from_json", &Inference::from_json)
      .def_static("from_generate", &Inference::from_generate)
      .def_static("from_local", &Inference::from_local)
      .def("forward_headers", &Inference::forward)
      .def("take_over", &Inference::take_over)
      .def("has_blocked_others", &Inference::has_blocked_others)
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
      .def("take_json_reply", &Inference::take_json_reply)
      .def("json_reply", &Inference::json_reply)
      .def("generate_reply", &Inference::generate_reply)
      .def("take_reply", &Inference::take_reply);

  module.def("parse_simple_http_request", [](const py::bytes& bytes) -> py::object {
    const std::optional<SimpleHttpRequest> request = parse_simple_http_request(bytes);
    if (!request) return py::none();
    const py::dict headers;
    for (const auto& [name, value] : request->headers) headers[py::bytes(name)] = py::bytes(value);
    return py::make_tuple(py::bytes(request->method), py::bytes(request->url), headers,
                          py::bytearray(request->body.data(), request->body.size()));
  });
  module.def("choose_model", [](std::string_view header, std::string_view model) {
    return lossy_str(choose_model(header, model));
  });
  module.attr("SMALLEST_POOLED_TENSOR") = smallest_pooled_tensor;
}

}  // namespace pyruntime
