// Wakes another process.
#pragma once

#include <sys/eventfd.h>

#include "pool/os_handles.h"

namespace pyruntime {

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
  // Clears the bell, and says whether it had rung. One that is slept on first waits for a ring or
  // a signal.
  bool answer() const {
    eventfd_t rings = 0;
    return eventfd_read(fd(), &rings) == 0;
  }

 private:
  Descriptor event_;
};

}  // namespace pyruntime
