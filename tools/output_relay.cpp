#include "output_relay.h"

#include <fcntl.h>
#include <pty.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

namespace shardwise::tools {
namespace {

/// A longer line is passed on in parts.
constexpr size_t kLongestLine = 1 << 20;
constexpr size_t kLargestPipe = 1 << 20;
constexpr double kShowSeconds = 0.1;

/// If the launcher writes to a terminal, the rank gets a pseudo-terminal, so that its C
/// library stays line-buffered.
bool open_terminal(int& our_end, int& rank_end) {
  if (openpty(&our_end, &rank_end, nullptr, nullptr, nullptr) != 0) return false;
  termios mode{};
  tcgetattr(rank_end, &mode);
  cfmakeraw(&mode);
  tcsetattr(rank_end, TCSANOW, &mode);
  return true;
}

}  // namespace

OutputRelay::OutputRelay(OutputQueue& queue, int target, std::string label)
    : queue_(queue), target_(target), is_terminal_(isatty(target) != 0), label_(std::move(label)) {
  std::array<int, 2> ends{};
  if (!(is_terminal_ && open_terminal(ends[0], ends[1])) && pipe(ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(),
                            "cannot make a pipe for a rank's output (see `ulimit -n`)");
  }
  our_end_ = ends[0];
  rank_end_ = ends[1];
  for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
  fcntl(our_end_, F_SETFL, O_NONBLOCK);
}

OutputRelay::~OutputRelay() {
  close_rank_end();
  close_our_end();
}

void OutputRelay::close_rank_end() {
  if (rank_end_ >= 0) close(rank_end_);
  rank_end_ = -1;
}

void OutputRelay::close_our_end() {
  if (our_end_ >= 0) close(our_end_);
  our_end_ = -1;
}

bool OutputRelay::pump() {
  // If our reader has closed its end, close ours, so that the rank gets SIGPIPE as it would
  // without the launcher.
  if (queue_.is_broken(target_)) close_our_end();
  if (our_end_ < 0) return false;
  std::array<char, 1 << 16> buffer;
  const ssize_t count = read(our_end_, buffer.data(), buffer.size());
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (count <= 0) {
    close_our_end();
    show();
    return false;
  }
  bytes_read_ += count;
  pending_.append(buffer.data(), count);
  const size_t whole = pending_.find_last_of("\r\n") + 1;
  queue_.add(this, target_, label_, pending_.substr(0, whole));
  pending_.erase(0, whole);
  if (whole > 0) show_at_.reset();
  if (pending_.size() > kLongestLine) show();
  if (is_terminal_ && !pending_.empty() && !show_at_) show_at_.emplace(kShowSeconds);
  return true;
}

void OutputRelay::show() {
  queue_.add(this, target_, label_, std::exchange(pending_, {}));
  show_at_.reset();
}

void OutputRelay::finish() {
  // Read at most a pipe's capacity, since a child that the rank left running may write forever.
  for (const size_t end = bytes_read_ + kLargestPipe; bytes_read_ < end && pump();) {
  }
  show();
}

}  // namespace shardwise::tools
