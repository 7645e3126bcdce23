#pragma once

#include <filesystem>
#include <string>

#include "safetensors/manifest.h"

namespace shardwise::detail {

/// The maximum number of ranks that write files in one save. A reader opens all of their files.
constexpr int kMaxWriters = 64;

/// The name of the file that `writer` writes in the save `id`: weights, or all other state.
std::string saved_file_name(const std::string& id, int writer, bool is_state);

/// Whether the marker file of the save `id` is visible to this process, which shows that it shares
/// `folder` with the rank that started the save.
bool save_marker_exists(const std::filesystem::path& folder, const std::string& id);

/// Locks a checkpoint folder for one save, and commits that save atomically. Only one rank creates
/// it. Failures throw `CheckpointError`.
///
/// A save writes its files under new names, and commits them by renaming the index into place. Its
/// files become garbage if it is never committed or is later replaced. Before either can happen, an
/// empty marker file records its id. So the next save finds whatever a killed process left, and
/// only files whose id is marked and is not the index's are ever removed.
class SaveFolder {
 public:
  /// Creates and locks the folder, and removes the files of interrupted saves. Throws if it holds
  /// weights that another program wrote or, for an export, any state besides weights.
  SaveFolder(std::filesystem::path path, bool is_export);

  const std::string& id() const { return id_; }
  /// The manifest of the folder's current checkpoint. Its id is empty if there is none.
  Manifest committed() const;
  /// The files that `manifest` names must be on the disk.
  void commit(const Manifest& manifest) const;
  /// Removes the garbage, if it can. No rank may still be writing.
  void try_remove_garbage() const noexcept;

 private:
  /// An open folder.
  struct Handle {
    explicit Handle(const std::filesystem::path& path);
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;
    ~Handle();
    void sync() const;

    std::filesystem::path path;
    int descriptor;
  };

  void mark(const std::string& id) const;
  /// Removes the files of every marked save but `kept`, the one that the index names.
  void remove_garbage(const std::string& kept) const;

  std::filesystem::path path_;
  Handle handle_;
  std::string id_ = random_save_id();
};

}  // namespace shardwise::detail
