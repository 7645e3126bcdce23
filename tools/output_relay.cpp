#include "output_relay.h"

#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

namespace shardwise::tools {
namespace {

/// A longer line is passed on in parts.
constexpr size_t kLongestLine = 1 << 20;

/// A rank whose output ends at a terminal gets one too, so that its C library flushes each line.
bool open_terminal(int& our_end, int& rank_end) {
  if (openpty(&our_end, &rank_end, nullptr, nullptr, nullptr) != 0) return false;
  termios mode{};
  tcgetattr(rank_end, &mode);
  cfmakeraw(&mode);
  tcsetattr(rank_end, TCSANOW, &mode);
  return true;
}

}  // namespace

bool write_all(int descriptor, const std::string& text) {
  for (size_t done = 0; done < text.size();) {
    const ssize_t written = write(descriptor, text.data() + done, text.size() - done);
    if (written >= 0) {
      done += written;
    } else if (errno == EAGAIN) {
      pollfd room{descriptor, POLLOUT, 0};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

OutputRelay::OutputRelay(int target, std::string label)
    : target_(target), label_(std::move(label)) {
  std::array<int, 2> ends{};
  if (!(isatty(target) != 0 && open_terminal(ends[0], ends[1])) && pipe(ends.data()) != 0) {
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
  if (our_end_ < 0) return false;
  std::array<char, 1 << 16> buffer;
  const ssize_t count = read(our_end_, buffer.data(), buffer.size());
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (count > 0) pending_.append(buffer.data(), count);
  if (count <= 0) close_our_end();
  emit(count <= 0);
  return count > 0;
}

void OutputRelay::finish() {
  // Bounded, since something that a rank left running may still be writing.
  for (int reads = 0; reads < 1024 && pump(); ++reads) {
  }
  emit(true);
}

void OutputRelay::emit(bool everything) {
  std::string lines;
  size_t start = 0;
  while (true) {
    // A lone carriage return ends a line too: progress bars redraw with it.
    size_t end = pending_.find_first_of("\r\n", start);
    if (end == std::string::npos) break;
    if (pending_.compare(end, 2, "\r\n") == 0) ++end;
    lines.append(label_).append(pending_, start, end + 1 - start);
    start = end + 1;
  }
  pending_.erase(0, start);
  if (!pending_.empty() && (everything || pending_.size() > kLongestLine)) {
    lines += label_ + pending_ + (label_.empty() ? "" : "\n");
    pending_.clear();
  }
  // With no reader left, the rank gets the broken pipe that it would have got without us.
  if (!write_all(target_, lines)) close_our_end();
}

}  // namespace shardwise::tools
