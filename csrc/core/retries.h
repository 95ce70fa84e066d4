// Calls that failed for a passing reason, and whose requests can wait: those with a receipt.
//
// Only the call that failed is made again, so no earlier step sees its request twice.
#pragma once

#include <memory>
#include <set>
#include <unordered_map>

#include "core/model.h"
#include "core/packet.h"

namespace pyruntime {

class Retries {
 public:
  static constexpr Duration pause = std::chrono::milliseconds(100);
  // A request that has been with this many workers when they died is taken to be the cause.
  static constexpr int most_deaths = 3;

  explicit Retries(Core& core) : core_(core) {}

  bool is_idle() const { return originals_.empty(); }
  // Before the call is admitted, which may change its request.
  void on_submit(const Call& call);
  // Whether the call is kept for another try. If not, its caller gets the response.
  bool hold(Call& call, Response& response);

 private:
  // What a model may take or overwrite of a request.
  struct Original {
    Packet parts;
    std::shared_ptr<Packet> packet;
    int deaths = 0;
  };
  struct Line {
    std::set<CallId> waiting;  // oldest first
    // Those that saw a worker die go one at a time, so that the cause takes no other with it again.
    CallId suspect = 0;
    Timer timer;
  };

  bool is_worth_another_try(const Call& call, Original& original, Status& status);
  bool is_retired(const Call& call) const;
  void on_pause_end(const Model* model);
  bool try_next(Line& line);
  void warn(const Call& call, const Status& status);

  Core& core_;
  std::unordered_map<CallId, Original> originals_;
  std::unordered_map<const Model*, Line> lines_;
  Instant next_warning_;
};

}  // namespace pyruntime
