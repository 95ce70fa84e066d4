// Random sequence batchers under random arrivals, results, errors, cancels, timeouts and crashes.
#include <random>
#include <set>

#include "base/text.h"
#include "pool/pool.h"
#include "sequence_models.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

using Row = StatefulWorker::Row;

// A worker, and what its present process has seen.
struct Process {
  Process(Core& core, std::shared_ptr<Scheduler> model) : worker(core, std::move(model)) {}

  StatefulWorker worker;
  std::map<std::size_t, SequenceId> slot_owners{};
  std::vector<std::uint32_t> open_at_batch{};  // sequences that are known to have spanned each
  std::deque<Row> streams{};                   // unanswered, though their batches have ended
};

// What has happened to an id, as its client and its model know it.
struct History {
  CallId last_accepted = 0;
  bool is_open = false;
  CallId last_run = 0;
  const Process* process = nullptr;
  std::size_t batch = 0;
  bool start_failed = false;
  std::int32_t sum = 0;
};

class SequenceWorld {
 public:
  explicit SequenceWorld(unsigned seed) : random_(seed) {
    SequenceOptions options{.is_direct = chance(2), .max_idle_us = 100U + below(3000)};
    slots_ = options.slots = options.is_direct ? 4 : 1 + below(7);
    options.max_delay_us = chance(2) ? below(100) : 0;
    options.min_utilization = chance(2) ? 0.5F : 0.0F;
    if (chance(2)) options.preferred_sizes = {2, 3};
    options.preserves_order = !options.is_direct && chance(2);
    is_direct_ = options.is_direct;
    is_iterative_ = options.is_iterative = chance(6);
    has_state_ = !chance(3);
    Signature signature = x_to_y(4);
    is_decoupled_ = signature.is_decoupled = chance(4);
    model_ = add_stateful(sim_, "m", signature,
                          has_state_ ? with_state(std::move(options)) : std::move(options));
    for (int count = 1 + below(3); count != 0; --count) {
      processes_.emplace_back(sim_.core, model_);
    }
  }

  // One event. Choosing an idle worker does not count as one.
  void step() {
    Process* process = nullptr;
    int event = 0;
    do {
      process = &*std::next(processes_.begin(), below(processes_.size()));
      event = below(400);
    } while (event >= 130 && event != 399 && !process->worker.is_dead() &&
             process->worker.is_idle() && (event >= 200 || process->streams.empty()));
    act(*process, event);
  }

  void act(Process& process, int event) {
    if (event < 90) return submit();
    if (event < 97) return cancel();
    if (event < 130) return sim_.advance(1us * below(60));
    if (process.worker.is_dead()) return process.worker.revive();
    if (event == 399) return kill(process);
    if (event < 200 && !process.streams.empty()) return end_stream(process);
    claim(process);
    if (event >= 230) finish_batch(process);
  }

  // Returns how many requests succeeded.
  std::size_t finish() {
    for (Process& process : processes_) {
      if (process.worker.is_dead()) process.worker.revive();
    }
    drain();
    std::size_t successes = 0;
    for (const auto& [call, previous] : previous_) {
      REQUIRE(sim_.responses.contains(call) != cancelled_.contains(call));
      if (cancelled_.contains(call) || sim_.code(call) != Code::ok) continue;
      const Tensors& outputs = sim_.responses.at(call).outputs;
      REQUIRE(outputs.size() == 1);
      REQUIRE(first_value(outputs[0]) == sums_.at(call));
      ++successes;
    }
    if (!is_iterative_) check_that_each_slot_is_free_once();
    REQUIRE(pool_.leased_bytes() == 0);
    REQUIRE(sim_.core.timers().next_due() == never);
    REQUIRE(model_->waiting() == 0);
    REQUIRE(sim_.warnings.empty());
    return successes;
  }

 private:
  int below(std::size_t limit) { return static_cast<int>(random_() % limit); }
  bool chance(std::size_t one_in) { return below(one_in) == 0; }

  void submit() {
    const int number = 1 + below(5);
    const SequenceId id = chance(2) ? SequenceId(text(number)) : std::uint64_t(number);
    History& history = histories_[id];
    const bool is_start = history.is_open ? chance(30) : !chance(10);
    Context context = in_sequence(id, Flags((is_start ? starts : 0) | (chance(8) ? ends : 0)));
    if (chance(10)) context.timeout_us = 1 + below(300);
    const Instant deadline = chance(30) ? sim_.core.now() + 1us * (1 + below(500)) : never;
    Tensor x = filled("X", {1, chance(10) ? 2048 : 1}, 1 + below(1000), pool_);
    const CallId call = sim_.submit(model_, std::move(x), context, {}, deadline);
    if (sim_.responses.contains(call)) {
      const Status& status = sim_.responses.at(call).status;
      REQUIRE(!is_start);
      REQUIRE(status.code == Code::invalid_argument);
      REQUIRE((!history.is_open || status.message.find("has ended, because") != std::string::npos));
      history.is_open = false;
      return;
    }
    REQUIRE((is_start || history.is_open));
    previous_[call] = is_start ? 0 : history.last_accepted;
    history.last_accepted = call;
    history.is_open = !context.sequence_end && !is_iterative_;
  }

  void cancel() {
    if (previous_.empty()) return;
    const CallId call =
        std::next(previous_.rbegin(), below(std::min<std::size_t>(previous_.size(), 8)))->first;
    if (!sim_.responses.contains(call)) cancelled_.insert(call);
    sim_.cancel(call);
  }

  void kill(Process& process) {
    process.slot_owners.clear();
    process.streams.clear();
    for (auto& [id, history] : histories_) {
      if (history.process == &process) history.process = nullptr;
    }
    process.worker.die();
  }

  // The invariants, as a model would see them.
  void claim(Process& process) {
    if (!process.worker.claim()) return;
    const StatefulWorker::Rows& rows = process.worker.next_rows();
    REQUIRE(rows.size() <= 4);
    REQUIRE(rows.back().is_ready);
    process.open_at_batch.push_back(0);
    std::set<SequenceId> ids;
    for (std::size_t slot = 0; slot < rows.size(); ++slot) {
      const Row& row = rows[slot];
      REQUIRE(row.state_size == rows[0].state_size);
      if (row.is_ready) {
        REQUIRE(ids.insert(row.id).second);
        check_step(process, row, slot);
      } else {
        REQUIRE(is_direct_);
        REQUIRE(!row.is_start);
        REQUIRE(row.x == 0);
        REQUIRE(row.state == 0);
      }
    }
  }

  void check_step(Process& process, const Row& row, std::size_t slot) {
    History& history = histories_.at(row.id);
    const std::size_t batch = process.open_at_batch.size() - 1;
    const bool is_another_round = row.call == history.last_run;
    REQUIRE((is_another_round ? is_iterative_ : row.call > history.last_run));
    if (previous_.at(row.call) == 0 && !is_another_round) {
      REQUIRE(row.is_start);
      process.slot_owners[slot] = row.id;
      history.batch = batch - 1;
    } else {
      REQUIRE((is_another_round || history.last_run == previous_.at(row.call)));
      REQUIRE(history.process == &process);
      REQUIRE(row.is_start == history.start_failed);
      REQUIRE((!is_direct_ || process.slot_owners.at(slot) == row.id));
    }
    while (history.batch != batch) REQUIRE(++process.open_at_batch[++history.batch] <= slots_);
    if (row.is_start) history.sum = 0;
    REQUIRE(row.state == history.sum);
    history.last_run = row.call;
    history.process = &process;
    history.start_failed = false;
  }

  Response answer(const Row& row, bool may_fail) {
    if (!row.is_ready) return StatefulWorker::sum(row, 1, pool_);
    History& history = histories_.at(row.id);
    if (may_fail && chance(20)) {
      history.start_failed = row.is_start;
      return {.status = {Code::unknown, "the model's own"}};
    }
    sums_[row.call] = row.state + row.x;
    if (has_state_) history.sum = row.state + row.x;
    return StatefulWorker::sum(row, chance(10) ? 2048 : 1, pool_);
  }

  void finish_batch(Process& process) {
    BatchResult result{.timing = {.compute_infer = 1us * below(80)}};
    for (const Row& row : process.worker.next_rows()) {
      std::optional<Response>& response = result.responses.emplace_back();
      if (is_iterative_ && row.is_ready && chance(2)) {
        result.rescheduled.push_back(row.call);
      } else if (is_decoupled_ && chance(2)) {
        process.streams.push_back(row);
      } else {
        response = answer(row, true);
      }
    }
    process.worker.end_batch(std::move(result));
  }

  void end_stream(Process& process) {
    const Row row = process.streams.front();
    process.streams.pop_front();
    process.worker.respond(row.call, answer(row, has_state_));
  }

  void drain() {
    for (int round = 0; sim_.core.open_calls() != 0 || model_->backlog() != 0; ++round) {
      REQUIRE(round < 100'000);
      sim_.advance(100us);
      for (Process& process : processes_) {
        while (!process.streams.empty()) end_stream(process);
        if (process.worker.is_idle()) continue;
        claim(process);
        finish_batch(process);
      }
    }
    sim_.advance(1s);
  }

  void check_that_each_slot_is_free_once() {
    const std::uint64_t all = slots_ * processes_.size();
    for (std::uint64_t id = 1; id <= all + 1; ++id) {
      sim_.submit(model_, {1, 1}, in_sequence(id, starts));
    }
    sim_.advance(100us);  // the longest delay, and no time passes after it
    for (Process& process : processes_) {
      while (!process.worker.is_idle()) process.worker.finish();
    }
    REQUIRE(model_->open_calls() == 1);
    for (Process& process : processes_) process.worker.die();
    model_->give_up("it is over");
    sim_.advance(1s);
  }

  std::mt19937 random_;
  Pool pool_{std::size_t{128} * 1024};  // small enough to fill
  Simulation sim_;
  std::shared_ptr<SequenceScheduler> model_;
  std::list<Process> processes_;
  std::uint32_t slots_;
  bool is_direct_;
  bool is_iterative_;
  bool is_decoupled_;
  bool has_state_;
  std::map<SequenceId, History> histories_;
  std::map<CallId, CallId> previous_;  // of each accepted call, in its sequence; zero for a START
  std::map<CallId, std::int32_t> sums_;
  std::set<CallId> cancelled_;
};

}  // namespace

TEST_CASE("every sequence runs in order in a slot of its own and every block comes back") {
  std::size_t successes = 0;
  for (unsigned seed = 0; seed < scaled(500); ++seed) {
    CAPTURE(seed);
    SequenceWorld world(seed);
    for (int event = 0; event < 2000; ++event) world.step();
    successes += world.finish();
  }
  INFO("(", successes, " successes)");
  REQUIRE(successes > 200 * scaled(500));
}

TEST_CASE("every sequence reaches a stateful step in order whatever the steps before it do") {
  for (unsigned seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Simulation sim;
    const auto before = sim.add_model("before", x_to_y(4));
    for (int count = 0; count < 3; ++count) sim.add_worker(before);
    StatefulWorker last(sim.core, add_stateful(sim, "last", x_to_y(4), {.slots = 4}));
    std::shared_ptr<GraphScheduler> outer;
    for (const auto& [name, callee] : {std::pair("inner", "last"), std::pair("outer", "inner")}) {
      Graph graph(GraphRules{"ensemble", static_cast<std::uint32_t>(random() % 3)});
      const NodeIndex first = graph.add({CallNode{"before", latest_version, {"Y"}}, "before"});
      const NodeIndex second = graph.add({CallNode{callee, latest_version, {"Y"}}, callee});
      graph.connect({Graph::input, first, {{"X", "X"}}});
      graph.connect({first, second, {{"Y", "X"}}});
      graph.connect({second, graph.add({OutputNode{}}), {{"Y", "Y"}}});
      outer = sim.add_graph(name, x_to_y(4), graph);
      outer->bind_steps();
    }

    std::map<SequenceId, std::int32_t> last_seen;
    std::int32_t sent = 0;
    Ids calls;
    for (int event = 0; event < 300 || sim.core.open_calls() != 0; ++event) {
      REQUIRE(event < 100'000);
      FakeWorker& worker = *std::next(sim.workers.begin(), static_cast<int>(random() % 3));
      const auto draw = random() % 40;
      if (event < 300 && draw < 8) {
        const Context context = in_sequence(1 + draw % 3, random() % 4 == 0 ? alone : starts);
        calls.push_back(sim.submit(outer, filled("X", {1, 1}, ++sent), context));
      } else if (draw == 8 && !calls.empty()) {
        sim.cancel(calls[random() % calls.size()]);
      } else if (draw < 30 && !worker.is_idle()) {
        worker.finish(1ms, draw == 9 ? Status{Code::unknown, "the model's own"} : Status{});
      } else if (!last.is_idle()) {
        for (const Row& row : last.next_rows()) {
          REQUIRE((!row.is_ready || std::exchange(last_seen[row.id], row.x) < row.x));
        }
        last.finish();
      }
    }
    sim.advance(1s);
    REQUIRE(last_seen.size() == 3);
    REQUIRE(outer->backlog() == 0);
  }
}
