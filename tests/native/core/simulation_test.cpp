// Random ensembles under random arrivals, results, errors, cancels, deadlines and crashes.
#include "simulation.h"

#include <random>
#include <set>

#include "base/text.h"
#include "pool/pool.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

// Every model maps its one or two inputs to their sum plus one, so a graph's output is `slope`
// times its input plus `offset`. Inputs are unique: a tensor in the wrong place shows.
struct Linear {
  std::int32_t slope;
  std::int32_t offset;
};

struct Callable {
  std::shared_ptr<Model> model;
  Linear line;  // of a graph
  bool is_graph;
};

constexpr std::int64_t longest_padded = 5;
constexpr std::int64_t token_budget = 18;

class World {
 public:
  explicit World(unsigned seed) : random_(seed) {
    for (int i = 0; i < 3; ++i) add_model();
    for (int i = 0; i < 2; ++i) add_graph();
  }

  void step() {
    FakeWorker& worker = *std::next(sim_.workers.begin(), below(sim_.workers.size()));
    const int event = below(100);
    if (event < 22) return submit();
    if (event < 26) return cancel();
    if (event < 36) return sim_.advance(std::chrono::microseconds(below(60)));
    if (worker.is_dead()) return worker.revive();
    if (event == 99) return worker.die();
    if (worker.is_idle()) return;
    check_batch(worker.next_calls());
    worker.claim();
    if (event < 50) return;
    const Status status = event == 98 ? Status{Code::unknown, "the model's own"} : Status{};
    worker.finish(std::chrono::microseconds(below(80)), status, &pool_);
  }

  // Returns how many requests succeeded.
  std::size_t finish() {
    for (FakeWorker& worker : sim_.workers) {
      if (worker.is_dead()) worker.revive();
    }
    for (int round = 0; sim_.core.open_calls() != 0; ++round) {
      REQUIRE(round < 10'000);
      sim_.advance(100us);
      for (FakeWorker& worker : sim_.workers) {
        if (!worker.is_idle()) worker.finish();
      }
    }
    std::size_t successes = 0;
    for (const auto& [call, value] : expected_) {
      REQUIRE(sim_.responses.contains(call) != cancelled_.contains(call));
      if (cancelled_.contains(call) || sim_.code(call) != Code::ok) continue;
      REQUIRE(first_value(sim_.responses.at(call).outputs.at(0)) == value);
      ++successes;
    }
    sim_.responses.clear();
    REQUIRE(pool_.leased_bytes() == 0);
    REQUIRE(sim_.core.timers().next_due() == never);
    REQUIRE(sim_.warnings.empty());
    return successes;
  }

 private:
  int below(std::size_t limit) { return static_cast<int>(random_() % limit); }
  bool chance(std::size_t one_in) { return below(one_in) == 0; }

  void add_model() {
    SchedulerOptions options{.has_dynamic_batching = !chance(3)};
    if (chance(2)) options.preferred_sizes = {2, 3};
    options.max_delay_us = chance(2) ? below(100) : 0;
    options.preserves_order = chance(3);
    if (!options.preserves_order && chance(2)) {
      options.priority_levels = 3;
      options.default_priority = 2;
    }
    options.default_policy.timeout_us = chance(3) ? 50 + below(200) : 0;
    options.default_policy.delays = !options.preserves_order && chance(2);
    options.default_policy.max_size = chance(4) ? 3 : 0;
    if (chance(2)) {
      options.padding = {{{"X"}, {"Z"}}, chance(2) ? 0 : longest_padded, token_budget};
      padding_.insert(text("m", callables_.size()));
    }
    Signature signature = x_to_y(4);
    signature.inputs.push_back(spec("Z"));
    signature.inputs.back().is_optional = true;
    auto model = sim_.add_model(text("m", callables_.size()), signature, options);
    for (int count = 1 + below(2); count != 0; --count) sim_.add_worker(model);
    callables_.push_back({model, {1, 1}, false});
  }

  void add_graph() {
    Graph graph({"ensemble", static_cast<std::uint32_t>(below(4))});
    std::vector<Linear> lines{{1, 0}};
    const auto feed = [&](NodeIndex source, NodeIndex target, const char* name) {
      graph.connect({source, target, {{source == Graph::input ? "X" : "Y", name}}});
      return lines[source];
    };
    for (int left = 1 + below(4); left != 0; --left) {
      const Callable& step = callables_[below(callables_.size())];
      const NodeIndex node =
          graph.add({CallNode{step.model->name(), latest_version, {"Y"}}, "step"});
      Linear in = feed(below(node), node, "X");
      if (!step.is_graph && chance(2)) {
        const Linear other = feed(below(node), node, "Z");
        in = {in.slope + other.slope, in.offset + other.offset};
      }
      lines.push_back({step.line.slope * in.slope, step.line.slope * in.offset + step.line.offset});
    }
    const NodeIndex output = graph.add({OutputNode{}});
    const Linear line = feed(output - 1, output, "Y");
    callables_.push_back(
        {sim_.add_graph(text("g", callables_.size()), x_to_y(4), graph), line, true});
  }

  void submit() {
    const Callable& target = callables_[below(callables_.size())];
    const auto value = static_cast<std::int32_t>(expected_.size());
    Context context;
    context.priority = below(4);
    const Instant deadline = chance(8) ? sim_.core.now() + 1us * below(300) : never;
    Tensor input = filled("X",
                          {1 + below(2), chance(10)  ? 2048
                                         : chance(2) ? 4
                                                     : 3 + below(4)},
                          value, pool_);
    const CallId call = sim_.submit(target.model, std::move(input), context, {}, deadline);
    expected_[call] = target.line.slope * value + target.line.offset;
  }

  void cancel() {
    if (expected_.empty()) return;
    const CallId call =
        std::next(expected_.rbegin(), below(std::min<std::size_t>(expected_.size(), 8)))->first;
    if (!sim_.responses.contains(call)) cancelled_.insert(call);
    sim_.cancel(call);
  }

  void check_batch(std::span<Call* const> calls) const {
    const bool pads = padding_.contains(calls[0]->model->name());
    std::uint32_t rows = 0;
    std::int64_t longest = 0;
    for (const Call* call : calls) {
      rows += call->rows;
      REQUIRE(call->request.inputs.size() == calls[0]->request.inputs.size());
      const std::int64_t length = call->request.inputs[0].shape[1];
      REQUIRE((pads || length == calls[0]->request.inputs[0].shape[1]));
      longest = std::max(longest, length);
    }
    REQUIRE((!pads || calls.size() == 1 || rows * longest <= token_budget));
    REQUIRE(rows <= 4);
  }

  std::mt19937 random_;
  Pool pool_{std::size_t{128} * 1024};  // small enough to fill
  Simulation sim_;
  std::vector<Callable> callables_;
  std::map<CallId, std::int32_t> expected_;
  std::set<CallId> cancelled_;
  std::set<std::string> padding_;  // the models that pad
};

}  // namespace

TEST_CASE("every request ends once with its own answer and every block comes back") {
  std::size_t successes = 0;
  for (unsigned seed = 0; seed < scaled(500); ++seed) {
    CAPTURE(seed);
    World world(seed);
    for (int event = 0; event < 2000; ++event) world.step();
    successes += world.finish();
  }
  REQUIRE(successes > 200 * scaled(500));
}
