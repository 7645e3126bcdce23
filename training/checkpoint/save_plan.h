#pragma once

#include "safetensors/header.h"
#include "training/checkpoint/slice_gather.h"
#include "training/checkpoint/writer.h"

// Which rank writes what, and where. Nothing here communicates.
namespace shardwise::detail {

/// One tensor of the files.
struct Outgoing {
  ModelTensor source;
  std::string stored;
  Window window;  // of the source: all of it, or one part of a fused one
  bool transpose;
  bool is_state;
  bool from_first_rank = false;

  int64_t bytes() const;
};

/// A few megabytes of one, which are gathered and written in one go.
struct Piece {
  const Outgoing* tensor;
  Window window;
  uint64_t offset;  // in its file
};

struct WriterPlan {
  int rank;
  std::array<std::string, 2> headers = {};  // of its weights' and its state's file; empty for none
  std::vector<Piece> pieces = {};
};

/// The weights under their stored names, then the state. Notes the ties in `manifest`. Throws
/// `CheckpointError` for what the format cannot hold.
std::vector<Outgoing> list_outgoing(const SaveContents& contents, Manifest& manifest);
Outgoing whole_outgoing(const ModelTensor& source, const std::string& stored, bool is_state);

/// Deals the tensors out evenly by size, and notes their files in `manifest`. Tensors at the end
/// that are `from_first_rank` may be left out on other ranks.
std::vector<WriterPlan> plan_writers(const std::vector<Outgoing>& tensors, int world_size,
                                     Manifest& manifest);

}  // namespace shardwise::detail
