// How one process wakes another, after writing a message to the ring buffer that they share.
#pragma once

#include <sys/eventfd.h>

#include <cstdint>

#include "pool/os_handles.h"

namespace pyruntime {

// An eventfd. A channel has one on which the worker sleeps, and one that the server polls with
// those of its other workers (link_set.h).
class Doorbell {
 public:
  enum class Kind : std::uint8_t { slept_on, polled };

  explicit Doorbell(Kind kind)
      : event_(checked(eventfd(0, EFD_CLOEXEC | (kind == Kind::polled ? EFD_NONBLOCK : 0)),
                       "eventfd")) {}
  explicit Doorbell(Descriptor event) : event_(std::move(event)) {}

  int fd() const { return event_.get(); }
  const Descriptor& file() const { return event_; }

  void ring() const { eventfd_write(fd(), 1); }
  // Resets the doorbell, and returns whether it had rung. A `slept_on` doorbell first blocks until
  // it rings or a signal arrives.
  bool answer() const {
    eventfd_t rings = 0;
    return eventfd_read(fd(), &rings) == 0;
  }

 private:
  Descriptor event_;
};

}  // namespace pyruntime
