#pragma once

#include "safetensors/header.h"
#include "training/checkpoint/slice_gather.h"
#include "training/checkpoint/writer.h"

// Which rank writes what, and where. Nothing here communicates.
namespace shardwise::detail {

/// One tensor as it is stored in a file.
struct SaveItem {
  ModelTensor source;
  std::string stored;
  Slice slice;  // of the source: all of it, or one part of a fused one
  bool transpose;
  bool is_state;
  bool from_first_rank = false;

  int64_t bytes() const;
};

/// A few megabytes of a `SaveItem`, which are gathered and written at once.
struct Chunk {
  const SaveItem* item;
  Slice slice;
  uint64_t offset;  // from the start of the item
};

struct WriterPlan {
  int rank;
  /// The tensors of its weights' file and of its state's, with checksums that are still zero.
  std::array<std::map<std::string, StoredTensor>, 2> files = {};
  std::vector<Chunk> chunks = {};
};

/// The weights under their stored names, then the state. Notes the ties in `manifest`. Throws
/// `CheckpointError` for what the format cannot hold.
std::vector<SaveItem> list_items(const SaveContents& contents, Manifest& manifest);
SaveItem whole_item(const ModelTensor& source, const std::string& stored, bool is_state);

/// Gives each tensor of one file its place.
std::map<std::string, StoredTensor> lay_out(std::vector<const SaveItem*> items);

/// Assigns the items to writers, balanced by size, and records their files in `manifest`. Trailing
/// items that are `from_first_rank` may be missing on the other ranks. An item's writer is on the
/// first stage that holds it.
std::vector<WriterPlan> plan_writers(const std::vector<SaveItem>& items,
                                     const ProcessGroupManager& groups, Manifest& manifest);

}  // namespace shardwise::detail
