#include "safetensors/save_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <iomanip>

#include "safetensors/output_file.h"
#include "safetensors/reader.h"
#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMarkerPrefix = ".shardwise-save-";

std::string marker_name(const std::string& id) { return concat(kMarkerPrefix, id); }
std::string temporary_index_name(const std::string& id) { return concat(".index-", id, ".json"); }

/// Unlike `fs::exists`, this is also true for a dangling symlink.
bool has_entry(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

bool remove_if_exists(const fs::path& path) { return unlink(path.c_str()) == 0 || errno == ENOENT; }

}  // namespace

std::string saved_file_name(const std::string& id, int writer, bool is_state) {
  return concat(is_state ? "state-" : "model-", std::setfill('0'), std::setw(5), writer, "-", id,
                ".safetensors");
}

bool save_marker_exists(const fs::path& folder, const std::string& id) {
  return access((folder / marker_name(id)).c_str(), F_OK) == 0;
}

SaveFolder::Handle::Handle(const fs::path& path) : path(path) {
  if (path.empty()) throw CheckpointError("the folder's name is empty; give one, such as `.`");
  if (access(path.c_str(), F_OK) != 0 && errno == ENOENT) {
    const Handle parent(path.has_parent_path() ? path.parent_path() : ".");
    if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) fail_with_errno("make the folder", path);
    parent.sync();
  }
  descriptor = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail_with_errno("open the folder", path);
}

SaveFolder::Handle::~Handle() { close(descriptor); }

void SaveFolder::Handle::sync() const {
  // EINVAL means that the file system cannot sync directories.
  if (fsync(descriptor) != 0 && errno != EINVAL) fail_with_errno("sync", path);
}

SaveFolder::SaveFolder(fs::path path, bool is_export) : path_(std::move(path)), handle_(path_) {
  if (flock(handle_.descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw CheckpointError("another job is saving to " + path_.string() +
                          "; give each its own folder");
  }
  if (has_entry(path_ / kSingleFileName)) {
    throw CheckpointError(concat(path_.string(), " holds a ", kSingleFileName,
                                 " that Shardwise did not write, and which other programs would "
                                 "read instead; save to another folder"));
  }
  const Manifest present = committed();
  if (is_export && !present.state.empty()) {
    throw CheckpointError(path_.string() +
                          " holds a checkpoint, whose optimizer or values would be lost; write "
                          "the weights to another folder");
  }
  remove_garbage(present.id);
  mark(id_);
}

Manifest SaveFolder::committed() const {
  const fs::path index = path_ / kIndexName;
  if (!has_entry(index)) return {};
  try {
    Manifest manifest = read_manifest(index);
    if (manifest.version > 0) return manifest;
  } catch (const CheckpointError& error) {
    throw CheckpointError(concat("the folder's index is not replaced, since ", error.what(),
                                 " Or save to another folder."));
  }
  throw CheckpointError(index.string() + " was not written by Shardwise; save to another folder");
}

void SaveFolder::mark(const std::string& id) const {
  if (!save_marker_exists(path_, id)) OutputFile(path_ / marker_name(id)).finish();
}

void SaveFolder::commit(const Manifest& manifest) const {
  const fs::path temporary = path_ / temporary_index_name(id_);
  OutputFile index(temporary);
  index.write(0, format_manifest(manifest));
  index.finish();
  // Check that the new checkpoint opens while the old one can still be kept.
  const SafetensorsReader weights(temporary);
  const SafetensorsReader state(path_, weights.manifest().state);

  if (const std::string old = committed().id; !old.empty()) mark(old);
  handle_.sync();
  if (std::rename(temporary.c_str(), (path_ / kIndexName).c_str()) != 0)
    fail_with_errno("rename", temporary);
  handle_.sync();
}

void SaveFolder::remove_garbage(const std::string& kept) const {
  std::vector<std::string> marked;
  for (const auto& entry : fs::directory_iterator(path_)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kMarkerPrefix)) continue;
    if (std::string id = name.substr(kMarkerPrefix.size()); is_save_id(id))
      marked.push_back(std::move(id));
  }
  if (marked.empty()) return;
  handle_.sync();  // the index that was just read must be the one on the disk
  for (const std::string& id : marked) {
    bool removed = remove_if_exists(path_ / temporary_index_name(id));
    for (int writer = 0; writer < kMaxWriters && id != kept; ++writer) {
      for (const bool is_state : {false, true}) {
        removed &= remove_if_exists(path_ / saved_file_name(id, writer, is_state));
      }
    }
    if (removed) remove_if_exists(path_ / marker_name(id));
  }
}

void SaveFolder::try_remove_garbage() const noexcept {
  try {
    remove_garbage(committed().id);
  } catch (const std::exception&) {
    return;  // the markers remain, so the next save tries again
  }
}

}  // namespace shardwise::detail
