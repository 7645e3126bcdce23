#pragma once

#include "settings.h"

namespace lm {

/// Trains on the token ids in `text`, and returns each step's loss. Steps take the text's windows
/// in order, and start again at its end. It throws if the run diverges.
std::vector<double> finetune(Model& model, const Tensor& text,
                             const sw::ProcessGroupManager& groups, const Settings& settings);

}  // namespace lm
