#include "safetensors/reader.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <span>

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

class InputFile {
 public:
  explicit InputFile(fs::path path)
      : path_(std::move(path)),
        descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) fail(concat("cannot be opened: ", std::strerror(errno)));
  }
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile() { close(descriptor_); }

  void read(uint64_t offset, uint64_t bytes, void* to) const {
    for (uint64_t done = 0; done < bytes;) {
      const ssize_t count = pread(descriptor_, static_cast<char*>(to) + done, bytes - done,
                                  static_cast<off_t>(offset + done));
      if (count == 0) fail("ends early; it is truncated, or changed while it was read");
      if (count < 0 && errno != EINTR) fail(concat("cannot be read: ", std::strerror(errno)));
      if (count > 0) done += count;
    }
  }

  std::map<std::string, StoredTensor> read_header() const {
    uint64_t length = 0;
    read(0, sizeof(length), &length);
    if (std::memcmp(&length, "version ", sizeof(length)) == 0) {
      fail("is a Git LFS pointer, not the weights; run `git lfs pull`");
    }
    if (length > kMaxHeaderBytes)
      fail("is not a safetensors file: its header would be over 100 MB");
    const uint64_t start = sizeof(length) + length;
    if (start > size()) fail("is truncated within its header; download it again");
    auto tensors = parse(sizeof(length), length,
                         [&](std::string_view json) { return parse_header(json, size() - start); });
    for (auto& entry : tensors) {
      entry.second.begin += start;
      entry.second.end += start;
    }
    return tensors;
  }

  Manifest read_index() const {
    if (size() > kMaxHeaderBytes) fail("is over 100 MB, too large for an index");
    Manifest manifest = parse(0, size(), parse_manifest);
    if (manifest.version > kFormatVersion) {
      fail(concat("has the format version ", manifest.version, ", and this release reads up to ",
                  kFormatVersion, ". Use a newer Shardwise."));
    }
    return manifest;
  }

  [[noreturn]] void fail(const std::string& problem) const {
    throw CheckpointError(path_.string() + " " + problem);
  }

 private:
  uint64_t size() const {
    struct stat status{};
    return fstat(descriptor_, &status) == 0 ? status.st_size : 0;
  }

  template <typename Parse>
  std::invoke_result_t<Parse, std::string_view> parse(uint64_t offset, uint64_t bytes,
                                                      Parse how) const {
    std::string json(bytes, '\0');
    read(offset, bytes, json.data());
    try {
      return how(json);
    } catch (const CheckpointError& error) {
      fail(concat("is damaged: ", error.what(), ". Download or write it again."));
    }
  }

  fs::path path_;
  int descriptor_;
};

Manifest read_manifest(const fs::path& index) { return InputFile(index).read_index(); }

SafetensorsReader::SafetensorsReader(fs::path folder, const FileMap& files)
    : folder_(std::move(folder)) {
  open_files(files);
}

SafetensorsReader::SafetensorsReader(const fs::path& path) {
  std::error_code unreadable;  // opening reports it better
  fs::path file = path;
  if (fs::is_directory(path, unreadable)) {
    // If both are there, this is the one that transformers takes.
    file = path / (fs::exists(path / kSingleFileName, unreadable) ? kSingleFileName : kIndexName);
    if (!fs::exists(file, unreadable) && !unreadable) {
      throw CheckpointError(concat(path.string(), " holds no checkpoint: it has neither ",
                                   kIndexName, " nor ", kSingleFileName));
    }
  }
  // Symlinks are not resolved: in Hugging Face's cache, each file links into another folder.
  folder_ = file.parent_path();
  if (file.extension() == ".json") {
    manifest_ = read_manifest(file);
    open_files(manifest_.weights);
    return;
  }
  const auto opened = std::make_shared<const InputFile>(file);
  tensors_ = opened->read_header();
  for (const auto& entry : tensors_) files_[entry.first] = opened;
}

void SafetensorsReader::open_files(const FileMap& files) {
  std::map<std::string, std::vector<std::string>> by_file;
  for (const auto& [tensor, file] : files) by_file[file].push_back(tensor);
  for (const auto& [name, tensors] : by_file) {
    const auto file = std::make_shared<const InputFile>(folder_ / name);
    auto header = file->read_header();
    for (const std::string& tensor : tensors) {
      if (!header.contains(tensor))
        file->fail("lacks `" + tensor + "`, which the index puts there");
      tensors_.insert(header.extract(tensor));
      files_[tensor] = file;
    }
  }
}

void SafetensorsReader::read(const std::string& name, uint64_t offset, uint64_t bytes,
                             void* to) const {
  const InputFile& file = *files_.at(name);
  const StoredTensor& tensor = tensors_.at(name);
  if (!tensor.checksum) return file.read(tensor.begin + offset, bytes, to);

  constexpr uint64_t kStep = 256 << 10;  // so that the bytes are summed while they are in the cache
  const bool is_whole = bytes == tensor.end - tensor.begin;
  Slices whole;
  Slices& so_far = is_whole ? whole : slices_[name];
  for (uint64_t done = 0; done < bytes; done += kStep) {
    const std::span piece(static_cast<char*>(to) + done, std::min(kStep, bytes - done));
    // The kernel fills a cached buffer faster than it fills `to`. That pays for the sum, if the
    // copy from there can write whole cache lines.
    const bool is_staged = piece.size() == kStep &&
                           reinterpret_cast<uintptr_t>(piece.data()) % 64 == 0 && offset % 4 == 0;
    if (is_staged) staging_.resize(kStep);
    char* const first_stop = is_staged ? staging_.data() : piece.data();
    file.read(tensor.begin + offset + done, piece.size(), first_stop);
    so_far.checksum.add(offset + done, {first_stop, piece.size()},
                        is_staged ? piece.data() : nullptr);
  }
  so_far.bytes += bytes;
  if (is_whole) check(name, whole);
}

void SafetensorsReader::check(const std::string& name, const Slices& read) const {
  const StoredTensor& tensor = tensors_.at(name);
  const uint64_t bytes = tensor.end - tensor.begin;
  if (bytes == 0 || read.bytes % bytes != 0) return;
  const uint64_t times = read.bytes / bytes;
  if (read.checksum == Checksum{tensor.checksum->sum * times, tensor.checksum->weighted * times})
    return;
  files_.at(name)->fail("is damaged: the values of `" + name +
                        "` do not match their checksum. Use another copy, or an earlier save.");
}

std::vector<SafetensorsReader::Slices> SafetensorsReader::slices_read() const {
  std::vector<Slices> all;
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.checksum) all.push_back(slices_[name]);
  }
  return all;
}

void SafetensorsReader::check_slices(const std::vector<Slices>& totals) const {
  auto total = totals.begin();
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.checksum) check(name, *total++);
  }
}

}  // namespace shardwise::detail
