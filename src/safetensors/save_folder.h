#pragma once

#include <filesystem>
#include <string>

#include "safetensors/manifest.h"

namespace shardwise::detail {

/// The most ranks that write files in one save. A reader opens all of those.
constexpr int kMaxWriters = 64;

/// The name of one of a save's files: of weights, or of all other state.
std::string saved_file_name(const std::string& id, int writer, bool is_state);

/// Whether this process sees the save `id` under way in `folder`.
bool sees_save(const std::filesystem::path& folder, const std::string& id);

/// One save's hold on its folder, kept by one rank. Throws `CheckpointError`.
///
/// A save writes files under new names, and renaming the index commits them. Before a save's files
/// can become garbage, by never being committed or by being replaced, an empty marker file names
/// its id. So whatever a kill leaves is found by the next save, and nothing is ever removed but the
/// files of a marked id that the index does not name.
class SaveFolder {
 public:
  /// Makes and locks the folder, and clears what interrupted saves left. It refuses one that holds
  /// someone else's weights, and for an export one that holds more than weights.
  SaveFolder(std::filesystem::path path, bool is_export);

  const std::string& id() const { return id_; }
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

  /// Its id is empty if there is no checkpoint yet.
  Manifest committed() const;
  void mark(const std::string& id) const;
  /// Removes the files of every marked save but `kept`, the one that the index names.
  void remove_garbage(const std::string& kept) const;

  std::filesystem::path path_;
  Handle handle_;
  std::string id_ = random_save_id();
};

}  // namespace shardwise::detail
