#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <cstdio>

#include "safetensors/file_writer.h"
#include "training/checkpoint/replica_drift.h"
#include "training/checkpoint/save_plan.h"
#include "training/checkpoint/slice_reader.h"
#include "util/text.h"

namespace shardwise {

std::map<std::string, at::Tensor> read_safetensors(const std::filesystem::path& path) {
  const detail::SafetensorsReader reader(path);
  std::map<std::string, at::Tensor> tensors;
  for (const auto& entry : reader.tensors()) {
    tensors[entry.first] = detail::read_whole(reader, entry.first);
  }
  return tensors;
}

void write_safetensors(const std::filesystem::path& file,
                       const std::map<std::string, at::Tensor>& tensors) {
  std::vector<detail::SaveItem> items;
  for (const auto& [name, values] : tensors) {
    if (!values.defined() || name == "__metadata__") {
      throw CheckpointError("`" + name + "` is undefined, or has a name that the format reserves");
    }
    items.push_back(detail::whole_item({{name}, values, {}, false}, name, /*is_state=*/false));
  }
  std::vector<const detail::SaveItem*> all;
  all.reserve(items.size());
  for (const detail::SaveItem& item : items) all.push_back(&item);

  const std::filesystem::path draft = detail::concat(file.string(), ".draft-", getpid());
  const auto remove_draft = c10::make_scope_exit([&] { unlink(draft.c_str()); });
  detail::SafetensorsWriter writer(draft, detail::lay_out(all));
  for (const auto& [name, values] : tensors) {
    writer.write(name, 0, detail::bytes_of_packed(detail::packed_on_host(values)));
  }
  writer.finish();
  if (std::rename(draft.c_str(), file.c_str()) != 0) detail::fail_with_errno("write", file);
}

}  // namespace shardwise
