// Microbenchmarks of the native core. Each line printed is a case's name, a tab, and nanoseconds
// of CPU for one operation.
//
//   bench_micro [SECONDS [PREFIX]]    about SECONDS for each case whose name begins with PREFIX
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <deque>
#include <list>
#include <random>

#include "base/text.h"
#include "codec/infer.h"
#include "codec/kserve_v1.h"
#include "engine/engine.h"
#include "graph/graph_scheduler.h"
#include "ipc/server_link.h"
#include "scheduler/queue_scheduler.h"
#include "scheduler/sequence/sequence_scheduler.h"

using namespace pyruntime;

namespace {

constexpr std::size_t kilobyte = 1 << 10;
constexpr std::size_t megabyte = 1 << 20;

class Stopwatch {
 public:
  Stopwatch(double seconds, std::string prefix) : seconds_(seconds), prefix_(std::move(prefix)) {}

  // Prints the median of five rounds. One call of `action` is `operations` operations.
  void time(const std::string& name, const auto& action, std::size_t operations = 1) const {
    if (!name.starts_with(prefix_)) return;
    std::size_t calls = 1;
    const auto round = [&] {
      const double start = cpu_seconds();
      for (std::size_t i = 0; i < calls; ++i) action();
      return cpu_seconds() - start;
    };
    while (round() < seconds_ / 10) calls *= 2;
    std::array<double, 5> rounds{};
    std::ranges::generate(rounds, round);
    std::ranges::sort(rounds);
    const auto count = static_cast<double>(calls * operations);
    std::printf("%s\t%.1f\n", name.c_str(), rounds[2] * 1e9 / count);
  }

 private:
  static double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

  double seconds_;
  std::string prefix_;
};

Signature x_to_y(std::uint32_t max_batch_size = 0) {
  return {max_batch_size, {{"X", DataType::fp32, {-1}}}, {{"Y", DataType::fp32, {-1}}}};
}

Tensor random_floats(std::size_t count, Storage& storage) {
  BufferRef data = storage.allocate(count * sizeof(float));
  std::minstd_rand random;
  std::generate_n(reinterpret_cast<float*>(data.data()), count,
                  [&] { return std::uniform_real_distribution<float>()(random); });
  return {"X", DataType::fp32, {static_cast<std::int64_t>(count)}, std::move(data), {}};
}

// Answers each call with its input, when it is told to.
class EchoWorker final : public Worker {
 public:
  explicit EchoWorker(std::shared_ptr<Scheduler> model) : model_(std::move(model)) {
    model_->add_worker(*this);
  }

  void offer(BatchId batch, std::span<Call* const> calls) override {
    BatchResult& result = batches_.emplace_back(BatchResult{.batch = batch});
    for (const Call* call : calls) {
      Response& response = result.responses.emplace_back().emplace();
      response.outputs.emplace_back(call->request.inputs[0].share()).name = "Y";
    }
  }
  bool revoke(BatchId) override { return false; }
  void cancel(CallId) override {}
  void credit(CallId, std::size_t) override {}

  void finish_batch() {
    if (batches_.empty()) return;
    BatchResult result = std::move(batches_.front());
    batches_.pop_front();
    model_->on_result(*this, std::move(result));
  }

 private:
  std::shared_ptr<Scheduler> model_;
  std::deque<BatchResult> batches_;
};

// A core whose clock stands still, and a client that insists on success.
class Rig final : public Caller {
 public:
  template <typename Kind>
  std::shared_ptr<Kind> add(const std::string& name, Signature signature, auto options) {
    auto model = std::make_shared<Kind>(core, name, 1, std::move(signature), std::move(options));
    core.registry().publish(name, {model});
    return model;
  }

  void submit(std::shared_ptr<Model> model, Tensor input, Context context = {}) {
    Request request{std::make_shared<Context>(std::move(context)), {}, {}};
    request.inputs.push_back(std::move(input));
    core.submit(std::move(model), std::move(request), *this, 0);
  }

  // Lets the workers take turns until every call is answered.
  void drain() {
    core.run_until_idle();
    while (core.open_calls() != 0) {
      for (EchoWorker& worker : workers) {
        worker.finish_batch();
        core.run_until_idle();
      }
    }
  }

  void on_response(std::uint64_t, Response response) override {
    if (!response.status.ok()) throw Error(response.status.code, response.status.message);
  }

  Core core{[](const std::string& warning) { throw Error(Code::internal, warning); }};
  std::list<EchoWorker> workers;
};

void time_pool(const Stopwatch& watch) {
  Pool pool(256 * megabyte);
  const std::shared_ptr<WorkerArena> arena = pool.add_worker_arena();
  arena->set_owner({[](Extent) {}, [](std::uint64_t) {}});
  for (const auto& [title, bytes] : {std::pair("64 KB", 64 * kilobyte), {"64 MB", 64 * megabyte}}) {
    const std::size_t size = bytes;
    watch.time(text("Pool: allocate and free ", title), [&] { (void)pool.allocate(size); });
    watch.time(text("Pool: adopt and free a worker's ", title),
               [&] { (void)arena->adopt({0, size}); });
  }
}

void time_ring(const Stopwatch& watch) {
  const auto ring = std::make_unique<Ring>();
  Outbox outbox(*ring);
  Inbox inbox(*ring);
  const std::string bytes(64, 'x');
  watch.time("Channel: a 64 B message through a ring", [&] {
    outbox.post([&] { outbox.put(bytes); });
    outbox.push();
    inbox.pull();
    invariant(inbox.next().has_value());
  });
}

// The engine and a worker's real end of the channel take turns on one thread, so nothing waits to
// be woken. The idle workers serve models of their own.
void time_channel(const Stopwatch& watch, const char* title, std::size_t size,
                  std::size_t idle_workers = 0) {
  rlimit files{};  // a link has several descriptors
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  if (files.rlim_max < 6 * idle_workers) return;

  Rig client;
  const auto fail = [](const std::string& fault) { throw Error(Code::internal, fault); };
  Engine engine(256 * megabyte, fail);
  std::shared_ptr<Scheduler> model;
  std::vector<Descriptor> worker_fds;
  for (std::size_t i = 0; i <= idle_workers; ++i) {
    model = std::make_shared<QueueScheduler>(engine.core(), text("echo", i), 1, x_to_y(),
                                             SchedulerOptions{});
    const std::shared_ptr<WorkerLink> link = engine.open_link();
    worker_fds = link->take_worker_fds();
    link->serve(model, getpid(), fail);
  }
  std::vector<int> fds;
  for (Descriptor& file : worker_fds) fds.push_back(file.release());
  DeviceMemory devices;
  ServerLink worker(fds, false, devices);

  const Shape shape{static_cast<std::int64_t>(size / sizeof(float))};
  watch.time(text("Channel: a request ", title), [&] {
    Request request{std::make_shared<Context>(), {}, {}};
    request.inputs.push_back({"X", DataType::fp32, shape, engine.pool().allocate(size), {}});
    engine.submit(model, std::move(request), client, 0);
    engine.run_pass();
    worker.pump();
    invariant(worker.claim_batch());
    worker.begin_compute();
    worker.end_compute();
    for (BatchItem& one : worker.batch()) {
      Tensor& input = one.request.inputs[0];
      input.data = worker.memory().capture(input.data.data(), input.data.size(), sizeof(float));
      one.response.outputs.emplace_back(std::move(input)).name = "Y";
      one.has_response = true;
      worker.close_call(one.call);
    }
    worker.finish_batch();
    worker.pump();
    engine.on_doorbell();
    invariant(engine.core().open_calls() == 0);
  });
}

// An operation is one request, from `submit` to its response. `depth` of them arrive together.
template <typename Kind>
void time_scheduler(const Stopwatch& watch, const char* title, auto options, std::size_t depth,
                    std::uint32_t max_batch_size = 32) {
  Storage heap;
  Rig rig;
  const auto model = rig.add<Kind>("echo", x_to_y(max_batch_size), std::move(options));
  rig.workers.emplace_back(model);
  Tensor x = random_floats(16, heap);
  if (max_batch_size != 0) x.shape = {1, 16};
  bool is_first = true;
  const auto burst = [&] {
    for (std::uint64_t i = 1; i <= depth; ++i) {
      Context context;
      context.priority = 1 + i % 4;
      if constexpr (std::is_same_v<Kind, SequenceScheduler>) {
        context.sequence_id = i;
        context.sequence_start = is_first;
      }
      rig.submit(model, x.share(), std::move(context));
    }
    is_first = false;
    rig.drain();
  };
  watch.time(text("Scheduler: ", title, ", ", depth, " waiting"), burst, depth);
}

void time_schedulers(const Stopwatch& watch) {
  for (const std::size_t depth : {1, 100, 1000}) {
    time_scheduler<QueueScheduler>(watch, "default", SchedulerOptions{}, depth, 0);
  }
  for (const std::size_t depth : {100, 1000}) {
    time_scheduler<QueueScheduler>(watch, "dynamic", SchedulerOptions{.has_dynamic_batching = true},
                                   depth);
  }
  const SchedulerOptions levels{
      .has_dynamic_batching = true, .priority_levels = 4, .default_priority = 1};
  time_scheduler<QueueScheduler>(watch, "dynamic with priorities", levels, 1000);
  time_scheduler<SequenceScheduler>(watch, "direct sequences", SequenceOptions{.slots = 32}, 32);
  for (const std::uint32_t depth : {100, 1000}) {
    time_scheduler<SequenceScheduler>(watch, "oldest sequences",
                                      SequenceOptions{.is_direct = false, .slots = depth}, depth);
  }
}

// An operation is one step of a chain, with its model's scheduler.
void time_router(const Stopwatch& watch, std::size_t steps) {
  Storage heap;
  Rig rig;
  Graph graph(GraphRules{"ensemble"});
  NodeIndex last = Graph::input;
  for (std::size_t i = 0; i < steps; ++i) {
    const std::string name = text("step", i);
    rig.workers.emplace_back(rig.add<QueueScheduler>(name, x_to_y(), SchedulerOptions{}));
    const NodeIndex node = graph.add({CallNode{name, latest_version, {"Y"}}, name});
    graph.connect({std::exchange(last, node), node, {{i == 0 ? "X" : "Y", "X"}}});
  }
  graph.connect({last, graph.add({OutputNode{}}), {{"Y", "Y"}}});
  const auto chain = rig.add<GraphScheduler>("chain", x_to_y(), std::move(graph));
  const Tensor x = random_floats(16, heap);
  const auto run = [&] {
    rig.submit(chain, x.share());
    rig.drain();
  };
  watch.time(text("Router: one step of ", steps), run, steps);
}

// Each decodes a request, and encodes a response, of one tensor.
void time_codecs(const Stopwatch& watch, const char* title, std::size_t floats) {
  Pool pool(256 * megabyte);
  Response response;
  response.outputs.push_back(random_floats(floats, pool));
  const Tensors& tensors = response.outputs;
  const Parameters parameters;
  const std::vector<std::string> outputs;
  const OutgoingRequest request{"echo", "", "", parameters, tensors, outputs};
  const ReplyHeader header{"echo", 1, ""};
  const Signature signature = x_to_y();

  std::string out;
  const auto time = [&](const char* codec, const auto& decode, const auto& encode) {
    watch.time(text("Codec: ", codec, ", decode ", title), decode);
    watch.time(text("Codec: ", codec, ", encode ", title), [&] {
      out.clear();
      encode();
    });
  };

  // The transport reads a message into a block of its own, so that it ends on a 16-byte boundary.
  // Reading the tensor's bytes, which come last, is no part of decoding.
  std::string proto;
  encode_request_proto(request, proto);
  const std::size_t padding = -proto.size() % 16;
  const auto receive = [&] {
    BufferRef message = pool.allocate(padding + proto.size()).slice(padding, proto.size());
    std::memcpy(message.data(), proto.data(), proto.size() - floats * sizeof(float));
    return message;
  };
  time(
      "protobuf",
      [&] {
        BufferRef message = receive();
        decode_infer_proto(std::move(message), pool);
      },
      [&] { encode_infer_proto(header, response, out); });

  std::string json;
  encode_request_json(request, json);
  time(
      "JSON", [&] { decode_infer_json(json, std::nullopt, pool); },
      [&] { encode_infer_json(header, {}, response, out); });

  const std::string head =
      text(R"({"inputs":[{"name":"X","datatype":"FP32","shape":[)", floats,
           R"(],"parameters":{"binary_data_size":)", floats * sizeof(float), "}}]}");
  const std::string binary = text(head, tensors[0].data.view());
  const ReplyFormat all_binary{.is_all_binary = true, .binary_outputs = {}};
  time(
      "HTTP binary", [&] { decode_infer_json(binary, head.size(), pool); },
      [&] { encode_infer_json(header, all_binary, response, out); });

  std::string array;
  encode_v1(tensors, array);
  const std::string v1 = text(R"({"instances":)", array, "}");
  time(
      "KServe V1", [&] { decode_v1(v1, "instances", signature.inputs, "X", pool); },
      [&] { encode_v1(tensors, out); });

  const std::string flat = text(R"({"X":)", array, "}");
  time(
      "generate", [&] { decode_generate(flat, signature, pool); },
      [&] { encode_generate(header, response, out); });
}

}  // namespace

int main(int count, char** arguments) try {
  const Stopwatch watch(count > 1 ? std::stod(arguments[1]) : 0.3, count > 2 ? arguments[2] : "");
  time_pool(watch);
  time_ring(watch);
  time_channel(watch, "of 1 KB to a worker and back", kilobyte);
  time_channel(watch, "of 64 KB to a worker and back", 64 * kilobyte);
  time_channel(watch, "of 64 MB to a worker and back", 64 * megabyte);
  time_channel(watch, "of 1 KB to one of 1,000 workers and back", kilobyte, 999);
  time_schedulers(watch);
  time_router(watch, 3);
  time_router(watch, 30);
  time_codecs(watch, "16 floats", 16);
  time_codecs(watch, "150,000 floats", 150'000);
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_micro: %s\n", error.what());
  return 1;
}
