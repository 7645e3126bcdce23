#include "transport/liveness/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <random>
#include <thread>

#include "transport/liveness/fork_safety.h"

namespace shardwise::detail {
namespace {

constexpr const char* kFolder = "/dev/shm/";
constexpr std::string_view kPrefix = "shardwise-";
constexpr std::string_view kDigits = "0123456789abcdef";
constexpr size_t kNameDigits = 32;
constexpr int kOpenFlags = O_RDWR | O_CLOEXEC | O_NOFOLLOW;

/// A length of 0 covers the whole file.
struct flock write_lock(off_t start, off_t length) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = start;
  lock.l_len = length;
  return lock;
}

// Open file description (OFD) locks, unlike per-process ones, also work when ranks are threads.
bool try_lock(int descriptor, off_t start, off_t length) {
  auto lock = write_lock(start, length);
  return fcntl(descriptor, F_OFD_SETLK, &lock) == 0;
}

bool is_ours_and_named(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 && status.st_uid == geteuid() && status.st_nlink > 0;
}

bool is_segment_name(const std::string& name) {
  return name.size() == kPrefix.size() + kNameDigits && name.starts_with(kPrefix) &&
         name.find_first_not_of(kDigits, kPrefix.size()) == std::string::npos;
}

}  // namespace

void Unmapper::operator()(std::byte* address) const { munmap(address, bytes); }

std::string Segment::random_name() {
  std::random_device random;
  std::string name(kPrefix);
  for (size_t i = 0; i < kNameDigits; ++i) name += kDigits[random() % kDigits.size()];
  return name;
}

std::unique_ptr<Segment> Segment::attach(const std::string& name, int rank) {
  if (!is_segment_name(name)) return nullptr;
  const std::string path = kFolder + name;
  // Between open and lock, another job may take the new file for abandoned and remove it.
  for (int attempt = 0; attempt < 200; ++attempt) {
    const int descriptor = open(path.c_str(), kOpenFlags | O_CREAT, S_IRUSR | S_IWUSR);
    if (descriptor < 0) return nullptr;
    if (try_lock(descriptor, rank, 1) && is_ours_and_named(descriptor)) {
      const int for_mapping = open(path.c_str(), kOpenFlags);
      if (for_mapping >= 0)
        return std::unique_ptr<Segment>(new Segment(for_mapping, descriptor, path));
    }
    close(descriptor);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return nullptr;
}

void Segment::remove_abandoned() {
  std::error_code error;
  for (std::filesystem::directory_iterator file(kFolder, error), end; !error && file != end;
       file.increment(error)) {
    if (!is_segment_name(file->path().filename())) continue;
    const int descriptor = open(file->path().c_str(), kOpenFlags);
    if (descriptor < 0) continue;
    if (try_lock(descriptor, 0, 0) && is_ours_and_named(descriptor)) unlink(file->path().c_str());
    close(descriptor);
  }
}

Segment::Segment(int descriptor, int lock_descriptor, std::string path)
    : descriptor_(descriptor),
      lock_descriptor_(lock_descriptor),
      closed_in_children_(close_in_children([=](int open) { return open == lock_descriptor; })),
      path_(std::move(path)) {}

Segment::~Segment() {
  // Only the last rank to close may unlink the file, since others may still need to open it.
  auto unlock = write_lock(0, 0);
  unlock.l_type = F_UNLCK;
  fcntl(lock_descriptor_, F_OFD_SETLK, &unlock);
  if (!path_.empty() && try_lock(lock_descriptor_, 0, 0)) remove_name();
  closed_in_children_.reset();
  close(lock_descriptor_);
  close(descriptor_);
}

void Segment::remove_name() {
  unlink(path_.c_str());
  path_.clear();
}

bool Segment::is_locked_by(int rank) const {
  auto lock = write_lock(rank, 1);
  return fcntl(lock_descriptor_, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

std::optional<size_t> Segment::free_bytes() const {
  struct statvfs status{};
  if (fstatvfs(descriptor_, &status) != 0 || status.f_blocks == 0) return std::nullopt;
  return status.f_bavail * status.f_frsize;
}

bool Segment::reserve(size_t offset, size_t bytes) const {
  int error = EINTR;
  while (error == EINTR) {
    error = posix_fallocate(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(bytes));
  }
  return error == 0;
}

void Segment::release(size_t offset, size_t bytes) const {
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

Mapping Segment::map(size_t offset, size_t bytes) const {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                       descriptor_, static_cast<off_t>(offset));
  if (address == MAP_FAILED) return {};
  return {static_cast<std::byte*>(address), Unmapper{bytes}};
}

size_t whole_pages(size_t bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

}  // namespace shardwise::detail
