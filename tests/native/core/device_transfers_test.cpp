// Requests and streams whose tensors must leave a GPU, under random cancels and failed copies.
#include <random>
#include <set>

#include "base/text.h"
#include "pool/slab.h"
#include "simulation.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

// A model whose calls wait until the test answers them.
class Manual final : public Model {
 public:
  Manual(Core& core, bool is_decoupled)
      : Model(core, "m", 1,
              {.inputs = {}, .outputs = {}, .is_decoupled = is_decoupled, .is_schemaless = true}) {}

  bool is_ready() const override { return true; }
  bool preserves_order() const override { return is_ordered; }

  bool is_ordered = false;
  std::map<CallId, Call*> open;
  Ids started;
  std::vector<std::size_t> abandoned;  // how many calls had started by then

  void abandon(const SequenceId&) override { abandoned.push_back(started.size()); }

 private:
  void start(Call& call) override {
    for (const Tensor& input : call.request.inputs) {
      REQUIRE((takes_device_tensors() || !input.data.is_on_device()));
    }
    open[call.id] = &call;
    started.push_back(call.id);
  }
  void cancel(Call& call) override {
    REQUIRE(open.erase(call.id) == 1);
    core().respond(call, {.status = {Code::cancelled, "cancelled"}});
  }
  void update_flow_control(Call& call) override { REQUIRE(open.contains(call.id)); }
  bool is_stuck(const Call& call, DeadlockSearch&) const override {
    return !open.contains(call.id);
  }
};

// The model streams its input, and then each next number. Reading "GPU" memory crashes, so a
// tensor there stands for the number that its block was made for.
class TransferWorld {
 public:
  explicit TransferWorld(unsigned seed) : random_(seed) {
    pool_.open_devices({slab_bytes}, 0);
    const auto maker = pool_.add_worker_arena();
    const SlabInfo facts{slab_id(maker->id(), 1), slab_bytes, 0};
    slab_ = std::make_shared<Slab>(facts, Descriptor(), maker, [](Extent) {});
    copy_worker_->take_device_tensors();
    sim_.core.open_transfers(copy_worker_);
  }

  void step() {
    const int event = below(100);
    if (event < 15) {
      submit();
    } else if (event < 18 && !calls_.empty()) {
      const CallId call = recent_call();
      if (!sim_.responses.contains(call)) cancelled_.insert(call);
      sim_.core.cancel(call);
    } else if (event < 26 && !calls_.empty()) {
      DeadlockSearch search;
      REQUIRE(!sim_.core.is_stuck(recent_call(), search));
      sim_.core.set_paused(recent_call(), below(2) == 0);
    } else if (event < 32) {
      sim_.advance(10us);
    } else if (event < 65) {
      move(event == 64);
    } else {
      send(below(3) == 0);
    }
    sim_.core.run_until_idle();
  }

  // Returns how many responses were right.
  std::size_t finish() {
    while (!copy_worker_->open.empty() || !model_->open.empty()) {
      move(false);
      send(true);
      sim_.core.run_until_idle();
    }
    REQUIRE(sim_.core.open_calls() == 0);
    REQUIRE(std::ranges::is_sorted(model_->started));
    std::size_t right = 0;
    for (const auto& [call, first] : calls_) {
      REQUIRE(sim_.responses.contains(call) != cancelled_.contains(call));
      const std::vector<std::int32_t>& heard = sim_.values[call];
      REQUIRE(std::ranges::adjacent_find(heard, std::greater_equal()) == heard.end());
      for (const std::int32_t value : heard)
        REQUIRE((value >= first && value < first + sent_[call]));
      const bool is_whole =
          !has_failed_ && !cancelled_.contains(call) && sim_.code(call) == Code::ok;
      REQUIRE((!is_whole || std::cmp_equal(heard.size(), sent_[call])));
      right += heard.size();
    }
    REQUIRE(pool_.pool_state().leased_on_device[0] == 0);
    return right;
  }

 private:
  static constexpr std::size_t slab_bytes = 1 << 20;

  int below(std::size_t limit) { return static_cast<int>(random_() % limit); }
  CallId recent_call() {
    return std::next(calls_.rbegin(), below(std::min<std::size_t>(calls_.size(), 4)))->first;
  }

  Tensor anywhere(std::int32_t value) {
    Tensor tensor = filled("X", {1}, value);
    if (below(3) == 0) return tensor;
    tensor.data = slab_->adopt({on_device_.size() * device_block, device_block}).slice(0, 4);
    on_device_.push_back(value);
    return tensor;
  }

  void submit() {
    const auto first = static_cast<std::int32_t>(1000 * calls_.size());
    const Instant deadline = below(8) == 0 ? sim_.core.now() + 15us : never;
    calls_[sim_.submit(model_, anywhere(first), {}, {}, deadline)] = first;
  }

  void send(bool is_final) {
    if (model_->open.empty()) return;
    Call& call = *std::next(model_->open.begin(), below(model_->open.size()))->second;
    Response response{.is_final = is_final};
    response.outputs.push_back(anywhere(first_value(call.request.inputs[0]) + sent_[call.id]++));
    if (is_final) model_->open.erase(call.id);
    sim_.core.respond(call, std::move(response));
  }

  // In any order, which is more than the real copy worker does.
  void move(bool fails) {
    if (copy_worker_->open.empty()) return;
    Call& call = *std::next(copy_worker_->open.begin(), below(copy_worker_->open.size()))->second;
    Response response{.status = {fails ? Code::internal : Code::ok, ""}};
    has_failed_ = has_failed_ || fails;
    for (const Tensor& order : call.request.inputs) {
      const std::size_t block = slab_->offset_of(order.data.data()) / device_block;
      response.outputs.push_back(filled("copy", {1}, on_device_.at(block)));
    }
    copy_worker_->open.erase(call.id);
    sim_.core.respond(call, std::move(response));
  }

  std::mt19937 random_;
  Pool pool_{1 << 20};
  Simulation sim_;
  std::shared_ptr<Slab> slab_;
  std::shared_ptr<Manual> copy_worker_ = std::make_shared<Manual>(sim_.core, false);
  std::shared_ptr<Manual> model_ = std::make_shared<Manual>(sim_.core, true);
  std::vector<std::int32_t> on_device_;  // by block
  std::map<CallId, std::int32_t> calls_;
  std::map<CallId, std::int32_t> sent_;
  std::set<CallId> cancelled_;
  bool has_failed_ = false;
};

// A model and a copy worker that the test answers for, and GPU memory for one tensor.
struct OneGpu {
  OneGpu() {
    pool.open_devices({4096}, 0);
    const auto maker = pool.add_worker_arena();
    const SlabInfo facts{slab_id(maker->id(), 1), 4096, 0};
    slab = std::make_shared<Slab>(facts, Descriptor(), maker, [](Extent) {});
    copy_worker->take_device_tensors();
    sim.core.open_transfers(copy_worker);
  }

  Tensor tensor(std::string name) const {
    return {std::move(name), DataType::int32, {1}, slab->adopt({0, 512}).slice(0, 4), {}};
  }
  void answer(Call& call, Tensor output) {
    Response response;
    response.outputs.push_back(std::move(output));
    sim.core.respond(call, std::move(response));
    sim.core.run_until_idle();
  }
  void finish_copy() { answer(*copy_worker->open.begin()->second, filled("copy", {1})); }

  Pool pool{1 << 20};
  std::shared_ptr<Slab> slab;
  Simulation sim;
  std::shared_ptr<Manual> copy_worker = std::make_shared<Manual>(sim.core, false);
  std::shared_ptr<Manual> model = std::make_shared<Manual>(sim.core, false);
};

}  // namespace

TEST_CASE("tensors leave a gpu in order and every call ends once") {
  std::size_t right = 0;
  for (unsigned seed = 0; seed < 400; ++seed) {
    CAPTURE(seed);
    TransferWorld world(seed);
    for (int event = 0; event < 200; ++event) world.step();
    right += world.finish();
  }
  REQUIRE(right > 10'000);
}

TEST_CASE("a sequence is ended only after its request that is being moved") {
  OneGpu gpu;
  Context context;
  context.sequence_id = std::uint64_t{7};
  gpu.sim.submit(gpu.model, gpu.tensor("X"), context);
  gpu.sim.core.abandon(*gpu.model, std::uint64_t{7});
  REQUIRE(gpu.model->abandoned.empty());

  gpu.finish_copy();
  REQUIRE(gpu.model->abandoned == std::vector<std::size_t>{1});
}

TEST_CASE("answer waits for an earlier one that is being moved only if its model keeps order") {
  for (const bool is_ordered : {false, true}) {
    OneGpu gpu;
    gpu.model->is_ordered = is_ordered;
    const CallId first = gpu.sim.submit(gpu.model, filled("X", {1}));
    const CallId second = gpu.sim.submit(gpu.model, filled("X", {1}));
    gpu.answer(*gpu.model->open.at(first), gpu.tensor("Y"));
    gpu.answer(*gpu.model->open.at(second), filled("Y", {1}));
    REQUIRE(gpu.sim.responses.contains(second) != is_ordered);
    gpu.finish_copy();
    REQUIRE((gpu.sim.responses.contains(first) && gpu.sim.responses.contains(second)));
  }
}

TEST_CASE("a slab must be its workers own and its blocks must not overlap") {
  Pool pool(1 << 20);
  pool.open_devices({4096}, 0);
  const auto maker = pool.add_worker_arena();
  const ArenaId id = slab_id(maker->id(), 1);
  const auto make = [&](const SlabInfo& facts) {
    return std::make_shared<Slab>(facts, Descriptor(), maker, [](Extent) {});
  };
  for (const SlabInfo facts : {SlabInfo{slab_id(maker->id() + 1, 1), 4096, 0},
                               {id, 8192, 0},
                               {id, 0, 0},
                               {id, 4096, 1},
                               {id, 4096, -1}}) {
    REQUIRE(is_refused([&] { make(facts); }));
  }
  const auto slab = make({id, 4096, 0});
  const BufferRef block = slab->adopt({512, 1024});
  for (const Extent extent : {Extent{1024, 512}, {0, 1024}, {3584, 1024}, {2048, 4}, {2048, 0}}) {
    REQUIRE(is_refused([&] { (void)slab->adopt(extent); }));
  }
}
