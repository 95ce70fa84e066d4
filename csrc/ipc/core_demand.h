// Counts the workers that want a CPU core, so that a model can tell how many its next run may use.
//
// A LinkSet has one CoreDemand, which each WorkerLink updates as its worker gets busy and idle. A
// link whose worker divides the cores copies a CoreReport to the channel before it sends a batch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/time.h"

namespace pyruntime {

// What all the other workers were doing when one was sent its batch.
struct alignas(8) CoreReport {
  std::uint32_t long_runs = 0;  // short ones end too soon to be worth leaving a core for
  bool is_contended = false;    // any is busy, or two have been busy at once lately

  std::uint32_t share_of(std::uint32_t cores) const {
    return std::max(1U, cores / (long_runs + 1));
  }
};

class CoreDemand {
 public:
  static constexpr Duration shortest_long_run = std::chrono::microseconds(500);
  // Contention is over once this many runs in a row have begun with no other under way.
  static constexpr std::uint32_t lone_runs_after_contention = 16;

  // One worker's part of the demand.
  class Claim {
   public:
    explicit Claim(CoreDemand& demand) : demand_(demand) {}

    // Does nothing if the worker is busy already.
    void set_busy(Duration expected) {
      if (std::exchange(is_busy_, true)) return;
      is_long_ = expected >= shortest_long_run;
      demand_.long_runs_ += is_long_;
      if (demand_.runs_++ != 0) {
        demand_.lone_runs_due_ = lone_runs_after_contention;
      } else if (demand_.lone_runs_due_ != 0) {
        --demand_.lone_runs_due_;
      }
    }

    void set_idle() {
      if (!std::exchange(is_busy_, false)) return;
      --demand_.runs_;
      demand_.long_runs_ -= std::exchange(is_long_, false);
    }

    CoreReport report() const {
      return {demand_.long_runs_ - is_long_, demand_.lone_runs_due_ != 0};
    }

   private:
    CoreDemand& demand_;
    bool is_busy_ = false;
    bool is_long_ = false;
  };

 private:
  std::uint32_t runs_ = 0;
  std::uint32_t long_runs_ = 0;
  std::uint32_t lone_runs_due_ = 0;
};

}  // namespace pyruntime
