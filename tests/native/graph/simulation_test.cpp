// Random nested graphs of every dialect, with streams and feeds, under deaths, cancels, deadlines,
// slow readers, a full pool and a tight memory limit. A calm world has only cancels, so there every
// request that is not refused must succeed.
#include <set>

#include "base/text.h"
#include "core/connection_quota.h"
#include "pool/pool.h"
#include "random_graphs.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

// A value is its request's number, then its place in a stream, then what the models have added.
constexpr int request_shift = 18, place_shift = 12;
constexpr std::size_t tight_budget = 16 << 10;

// One request's stream in eight is longer than a sender's credit.
std::size_t stream_length(std::int32_t value) {
  const auto request = static_cast<std::size_t>(value >> request_shift);
  return request % 8 == 7 ? stream_credit + 4 : request % 4;
}

// Answers a call with a stream of its input, as far as it has credit.
class StreamWorker final : public SimulatedWorker {
 public:
  using SimulatedWorker::SimulatedWorker;

  void credit(CallId call, std::size_t cost) override {
    if (const auto open = open_.find(call); open != open_.end()) open->second.credit += cost;
  }
  void crash() {
    open_.clear();
    die();
  }

  // Says whether it could do anything.
  bool work(std::size_t choice, Storage& storage) {
    if (!is_idle()) {
      for (const Call* call : next_calls()) {
        open_.emplace(call->id, Stream{call->request.inputs.at(0).share()});
      }
      leave_open();
      return true;
    }
    Ids able;
    for (const auto& [call, stream] : open_) {
      if (stream.credit != 0 || is_cancelled(call)) able.push_back(call);
    }
    if (!able.empty()) send(able[choice % able.size()], storage);
    return !able.empty();
  }

 private:
  struct Stream {
    Tensor input;
    std::size_t sent = 0;
    std::size_t credit = stream_credit;
  };

  bool is_cancelled(CallId call) const { return std::ranges::count(cancelled, call) != 0; }

  void send(CallId call, Storage& storage) {
    Stream& stream = open_.at(call);
    const std::int32_t input = first_value(stream.input);
    if (stream.sent == stream_length(input) || is_cancelled(call)) {
      open_.erase(call);
      return respond(call, {.is_empty = true});
    }
    Response response{.is_final = false};
    const auto place = static_cast<std::int32_t>(stream.sent++);
    response.outputs.push_back(
        filled("Y", stream.input.shape, input + (place << place_shift), storage));
    --stream.credit;
    respond(call, std::move(response));
  }

  std::map<CallId, Stream> open_;
};

// Takes what a fed pipeline has joined, which must all have come under one key.
class Sink final : public HeldModel {
 public:
  explicit Sink(Core& core) : HeldModel(core, "sink") {}

  bool takes_packets() const override { return true; }

  void answer() {
    Call& call = take();
    for (const Tensor& tensor : call.request.packet->tensors) {
      REQUIRE(text(first_value(tensor) >> request_shift) == call.request.context->key);
    }
    ++joined;
    core().respond(call, {});
    core().run_until_idle();
  }

  std::size_t joined = 0;
};

// Over all seeds, to show that the simulation gets where it should.
struct Totals {
  std::size_t successes = 0;
  std::size_t failures = 0;
  std::size_t long_streams = 0;
  std::size_t joined_feeds = 0;
  std::size_t pool_fills = 0;
  std::size_t waits_in_line = 0;
};

class GraphWorld {
 public:
  GraphWorld(unsigned seed, Pool& pool, Totals& totals)
      : random_(seed), is_calm_(seed % 3 == 0), pool_(pool), totals_(totals) {
    sim_.reserved_bytes = 100;
    if (seed % 2 == 0) sim_.core.memory_limiter()->limit = tight_budget;
    connections_ = {nullptr, std::make_shared<ConnectionQuota>(sim_.core.memory_limiter())};
    for (int count = 0; count < 3; ++count) add_model();
    for (int count = 0; count < 3; ++count) add_open_graph(false);
    add_fed_pipeline();
    add_streams();
    add_open_graph(true);
  }

  void step() {
    const std::size_t event = below(200);
    sim_.throttle = connections_[event % 2];
    if (event < 14) return submit();
    if (event < 16) return cancel();
    if (event < 20) return feed();
    if (event < 22) return pause();
    if (event < 23) return leave_answer_unread();
    if (event < 36) return sim_.advance(microseconds(below(60)));
    if (event < 70) return answer_callback(event == 69 && !is_calm_);
    if (event < 100) return stream(event == 99 && !is_calm_ && chance(3));

    FakeWorker& worker =
        *std::next(sim_.workers.begin(), std::ptrdiff_t(below(sim_.workers.size())));
    if (worker.is_dead()) return worker.revive();
    if (event == 199 && !is_calm_) return worker.die();
    if (worker.is_idle()) return;
    worker.claim();
    if (event < 110) return;
    const Status status = event == 198 && !is_calm_ ? Status{Code::unknown, "its own"} : Status{};
    worker.finish(microseconds(below(80)), status, &pool_);
  }

  void finish() {
    for (const auto& [call, sent] : sent_) sim_.core.set_paused(call, false);
    unread_ = {};
    for (int round = 0; work() || sim_.core.timers().next_due() != never; ++round) {
      REQUIRE(round < 100'000);
      sim_.advance(50us);
    }
    REQUIRE(sim_.core.open_calls() == 0);
    REQUIRE(sim_.warnings.empty());
    for (const auto& [call, sent] : sent_) check_ending(call, sent);
    for (const Target& target : targets_) REQUIRE(target.model->backlog() == 0);
    REQUIRE(fed_->backlog() == 0);
    REQUIRE(sim_.core.memory_limiter()->bytes == 0);
    totals_.joined_feeds += sink_->joined;
    sim_.responses.clear();
    REQUIRE(pool_.leased_bytes() == 0);
  }

 private:
  using Target = Callee;
  struct Sent {
    Target target;
    std::int32_t value;
  };

  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool chance(std::size_t one_in) { return below(one_in) == 0; }

  void add_model() {
    SchedulerOptions options{.has_dynamic_batching = chance(2)};
    options.max_delay_us = chance(2) ? below(100) : 0;
    options.preserves_order = chance(3);
    options.default_policy.timeout_us = !is_calm_ && chance(4) ? 100 + below(400) : 0;
    options.default_policy.max_size = !is_calm_ && chance(4) ? 4 : 0;
    const auto model = sim_.add_model(text("m", callees_.size()), x_to_y(4), options);
    for (std::size_t count = 1 + below(2); count != 0; --count) sim_.add_worker(model);
    callees_.push_back({model, {1, 1}});
  }

  std::shared_ptr<GraphScheduler> publish(Signature signature, const Graph& graph) {
    auto graph_scheduler = sim_.add_graph(text("g", ++graphs_), std::move(signature), graph);
    if (chance(2)) graph_scheduler->bind_steps();
    return graph_scheduler;
  }
  std::shared_ptr<GraphScheduler> publish_open(const Graph& graph) {
    return publish({.inputs = {}, .outputs = {}, .is_schemaless = true}, graph);
  }

  // The first graph may be a step of the others.
  void add_open_graph(bool may_gather) {
    const bool batches_steps = may_gather && chance(3);
    GraphMaker maker(random_, callees_, callback_, batches_steps || chance(2), is_calm_);
    GraphMaker::Source last = maker.part({}, targets_.empty() ? 1 : 2);
    if (batches_steps) last = maker.batched_call(last);
    maker.answer(last);
    targets_.push_back({publish_open(maker.graph()), last.adds});
    if (targets_.size() == 1) callees_.push_back(targets_.back());
  }

  void add_fed_pipeline() {
    GraphMaker maker(random_, callees_, callback_, true, is_calm_);
    Graph& graph = maker.graph();
    const NodeIndex sink =
        graph.add({CallbackNode{sink_}, "sink", static_cast<Join>(below(3)), 100 + below(900)});
    for (NodeIndex& entry : entries_) {
      entry = graph.add({EntryNode{}, "", Join::inner, 100 + below(900)});
      graph.connect({maker.part({entry}, 1).node, sink, {{"Y", "Y"}}});
    }
    fed_ = publish_open(graph);
  }

  // A decoupled model, an ensemble around it, and another around that.
  void add_streams() {
    Signature signature = x_to_y(4);
    signature.is_decoupled = true;
    const auto source = sim_.add_model("source", signature, {.preserves_order = false});
    for (int count = 0; count < 2; ++count) streamers_.emplace_back(sim_.core, source);
    targets_.push_back({source, {}});
    for (int depth = 0; depth < 2; ++depth) {
      Graph graph({"ensemble", static_cast<std::uint32_t>(below(4))});
      NodeIndex last = Graph::input;
      Range adds;
      const auto then = [&](const Callee& step) {
        const NodeIndex node = graph.add({CallNode{step.model->name(), latest_version, {"Y"}}});
        graph.connect({last, node, {{last == Graph::input ? "X" : "Y", "X"}}});
        last = node;
        adds = adds + step.adds;
      };
      if (chance(2)) then(callees_[below(callees_.size())]);
      then(targets_.back());
      then(callees_[below(callees_.size())]);
      graph.connect({last, graph.add({OutputNode{}}), {{"Y", "Y"}}});
      targets_.push_back({publish(signature, graph), adds});
    }
  }

  Tensor input(const char* name, std::size_t request) {
    const auto value = static_cast<std::int32_t>(request << request_shift);
    Tensor made = filled(name, {1, chance(3) ? 2048 : 1}, value, pool_);
    if (made.shape[1] != 1 && made.data.arena() == nullptr) ++totals_.pool_fills;
    return made;
  }

  void submit() {
    const Target& target = targets_[below(targets_.size())];
    const bool has_deadline = !is_calm_ && chance(6);
    const Instant deadline = has_deadline ? sim_.core.now() + microseconds(below(500)) : never;
    Tensor x = input("X", sent_.size());
    const Sent sent{target, first_value(x)};
    sent_.emplace(sim_.submit(target.model, std::move(x), {}, {}, deadline), sent);
    if (!target.model->signature().is_decoupled) totals_.waits_in_line += target.model->waiting();
  }

  // Zero if there is none.
  CallId recent_call() {
    const std::size_t back = below(8);
    return back < sent_.size() ? std::next(sent_.rbegin(), std::ptrdiff_t(back))->first : 0;
  }
  void cancel() {
    const CallId call = recent_call();
    if (!sim_.responses.contains(call)) cancelled_.emplace(call, sim_.values[call].size());
    sim_.cancel(call);
  }
  void pause() {
    sim_.core.set_paused(recent_call(), chance(2));
    sim_.core.run_until_idle();
  }

  // It holds the model back, or one connection's calls, until the next such event.
  void leave_answer_unread() {
    const std::vector<std::shared_ptr<Model>> models{targets_[below(targets_.size())].model,
                                                     callees_[below(callees_.size())].model};
    unread_ = {models[below(2)]->model_quota(), connections_[below(2)], below(2) * tight_budget};
  }

  void feed() {
    const std::size_t key = sent_.size() / 2 + below(2);
    auto context = std::make_shared<Context>();
    context->key = text(key);
    Packet packet{std::move(context)};
    packet.tensors.push_back(input("Y", key));
    fed_->feed(entries_[below(entries_.size())], std::move(packet));
    sim_.core.run_until_idle();
  }

  void answer_callback(bool fails) {
    if (sink_->held() != 0) sink_->answer();
    if (callback_->held() == 0) return;
    callback_->answer(below(callback_->held()),
                      fails ? Status{Code::unknown, "it raised"} : Status{});
  }

  void stream(bool crashes) {
    StreamWorker& worker = chance(2) ? streamers_.front() : streamers_.back();
    if (worker.is_dead()) return worker.revive();
    if (crashes) return worker.crash();
    for (std::size_t left = 1 + below(3); left != 0; --left) worker.work(random_(), pool_);
  }

  // Lets every worker and callback act once, and returns whether anyone had work.
  bool work() {
    sim_.core.run_until_idle();
    bool has_worked = callback_->held() + sink_->held() != 0;
    answer_callback(false);
    for (StreamWorker& worker : streamers_) {
      if (worker.is_dead()) worker.revive();
      has_worked |= worker.work(0, pool_);
    }
    for (FakeWorker& worker : sim_.workers) {
      has_worked |= worker.is_dead() || !worker.is_idle();
      if (worker.is_dead()) worker.revive();
      if (!worker.is_idle()) worker.finish(1ms, {}, &pool_);
    }
    return has_worked || std::ranges::any_of(streamers_, [](auto& one) { return !one.is_idle(); });
  }

  void check_ending(CallId call, const Sent& sent) {
    const auto& [target, input] = sent;
    const std::vector<std::int32_t>& values = sim_.values[call];
    for (std::size_t place = 0; place < values.size(); ++place) {
      REQUIRE(target.adds.has(values[place] - input - static_cast<int>(place << place_shift)));
    }
    REQUIRE(sim_.responses.contains(call) != cancelled_.contains(call));
    if (cancelled_.contains(call)) {
      REQUIRE(values.size() == cancelled_.at(call));
      return;
    }

    const Response& last = sim_.responses.at(call);
    if (!last.status.ok()) {
      const bool is_refusal = last.status.message.starts_with("the server is overloaded");
      if (is_calm_ && !is_refusal) throw std::logic_error(last.status.message);
      ++totals_.failures;
      return;
    }
    REQUIRE(values.size() == (target.model->signature().is_decoupled ? stream_length(input) : 1));
    if (!last.is_empty) REQUIRE(last.outputs.at(0).shape[0] == 1);
    ++totals_.successes;
    if (values.size() > stream_credit) ++totals_.long_streams;
  }

  std::mt19937 random_;
  bool is_calm_;
  Pool& pool_;
  Totals& totals_;
  Simulation sim_;
  std::vector<std::shared_ptr<ConnectionQuota>> connections_;
  UnreadResponse unread_;
  std::shared_ptr<FakeCallback> callback_ = std::make_shared<FakeCallback>(sim_.core);
  std::shared_ptr<Sink> sink_ = std::make_shared<Sink>(sim_.core);
  std::list<StreamWorker> streamers_;
  std::vector<Callee> callees_;
  std::vector<Target> targets_;
  std::shared_ptr<GraphScheduler> fed_;
  std::array<NodeIndex, 2> entries_{};
  int graphs_ = 0;
  std::map<CallId, Sent> sent_;
  std::map<CallId, std::size_t> cancelled_;  // with the responses that each had had
};

}  // namespace

TEST_CASE("every request to any graph ends once with its own answer and every block comes back") {
  Totals totals;
  const unsigned seeds = scaled(300);
  for (unsigned seed = 0; seed < seeds; ++seed) {
    CAPTURE(seed);
    Pool pool(std::size_t{64} * 1024);  // small enough to fill
    {
      GraphWorld world(seed, pool, totals);
      for (int event = 0; event < 1500; ++event) world.step();
      world.finish();
    }
    REQUIRE(pool.leased_bytes() == 0);
  }
  INFO("(", totals.successes, " successes, ", totals.failures, " failures, ", totals.long_streams,
       " long streams, ", totals.joined_feeds, " joined feeds, ", totals.pool_fills,
       " times full)");
  REQUIRE(totals.successes > 40 * seeds);
  REQUIRE(totals.failures > 4 * seeds);
  REQUIRE(totals.long_streams > seeds);
  REQUIRE(totals.joined_feeds > seeds);
  REQUIRE(totals.pool_fills > seeds);
  REQUIRE(totals.waits_in_line > seeds);
}
