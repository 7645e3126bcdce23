#pragma once

#include <list>

#include "support/process.h"

/// Ranks started from plain variables. No launcher ends them, so each must end by itself.
class BareJob {
 public:
  BareJob(int size, const Command& command, int absent = -1) {
    const int port = free_port();
    for (int rank = 0; rank < size; ++rank) {
      ranks_.emplace_back(rank == absent ? Command{"true"} : command, plain_rank(rank, size, port));
    }
  }

  Process& operator[](int rank) { return *std::next(ranks_.begin(), rank); }

 private:
  std::list<Process> ranks_;
};
