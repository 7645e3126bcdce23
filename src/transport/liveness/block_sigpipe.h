#pragma once

#include <pthread.h>

#include <csignal>

namespace shardwise::detail {

/// Threads that this thread starts in the object's lifetime have SIGPIPE blocked, and so do the
/// threads that they start. Their writes to a dead peer's socket then fail with an error, where the
/// signal would end the process without a word. The program's own handling of it stays as it is.
class BlockSigpipe {
 public:
  BlockSigpipe() {
    sigset_t sigpipe;
    sigemptyset(&sigpipe);
    sigaddset(&sigpipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe, &before_);
  }
  BlockSigpipe(const BlockSigpipe&) = delete;
  BlockSigpipe& operator=(const BlockSigpipe&) = delete;
  ~BlockSigpipe() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

}  // namespace shardwise::detail
