#pragma once

// ResNet-18 on image tiles. Its tensors have the names that timm and torchvision give them.

#include <shardwise/shardwise.h>

namespace resnet {

namespace sw = shardwise;
namespace nn = torch::nn;

/// This rank's part of an activation, and which part that is.
struct Tile {
  torch::Tensor values;
  sw::Placement placement;
};

/// The ranks that hold the tiles of one image, and those that hold all images.
struct TileGroups {
  sw::Group tiles, batch;
};

/// A convolution and its batch norm, which it registers in `parent` under those names.
class ConvNorm {
 public:
  ConvNorm(nn::Module& parent, const std::string& conv_name, const std::string& norm_name,
           nn::Conv2dOptions options, const TileGroups& groups)
      : conv_(parent.register_module(conv_name, sw::Conv2d(options.bias(false), groups.tiles))),
        norm_(parent.register_module(norm_name,
                                     sw::SyncBatchNorm(options.out_channels(), groups.batch))) {}

  Tile operator()(const Tile& x) {
    return {norm_(conv_(x.values, x.placement)), conv_->output_placement(x.placement)};
  }

 private:
  sw::Conv2d conv_;
  sw::SyncBatchNorm norm_;
};

inline Tile relu(const Tile& x) { return {x.values.relu_(), x.placement}; }

struct BasicBlock : nn::Module {
  BasicBlock(int64_t in, int64_t out, int64_t stride, const TileGroups& groups)
      : first(*this, "conv1", "bn1", nn::Conv2dOptions(in, out, 3).stride(stride).padding(1),
              groups),
        second(*this, "conv2", "bn2", nn::Conv2dOptions(out, out, 3).padding(1), groups) {
    if (stride == 1) return;
    shortcut.emplace(*register_module("downsample", std::make_shared<nn::Module>()), "0", "1",
                     nn::Conv2dOptions(in, out, 1).stride(stride), groups);
  }

  // Both branches have the same stride, so their tiles match.
  Tile forward(const Tile& x) {
    const Tile y = second(relu(first(x)));
    y.values.add_(shortcut ? (*shortcut)(x).values : x.values);
    return relu(y);
  }

  ConvNorm first, second;
  std::optional<ConvNorm> shortcut;
};

struct ResNet18 : nn::Module {
  explicit ResNet18(const TileGroups& groups)
      : stem(*this, "conv1", "bn1", nn::Conv2dOptions(3, 64, 7).stride(2).padding(3), groups) {
    for (int64_t stage = 0; stage < 4; ++stage) {
      const int64_t width = 64 << stage, stride = stage == 0 ? 1 : 2;
      const auto down = std::make_shared<BasicBlock>(width / stride, width, stride, groups);
      const auto same = std::make_shared<BasicBlock>(width, width, 1, groups);
      register_module(c10::str("layer", stage + 1), nn::ModuleList(down, same));
      blocks.insert(blocks.end(), {down, same});
    }
    head = register_module("fc", sw::Linear(512, 1000));
  }

  /// `[images, 1000]` logits, which all ranks that hold tiles of those images get.
  torch::Tensor forward(const Tile& images) {
    Tile x = relu(stem(images));
    x = {pool(x.values, x.placement), pool->output_placement(x.placement)};
    for (const auto& block : blocks) x = block->forward(x);
    return head(sw::global_average_pool(x.values, x.placement));
  }

  /// The layout in which convolutions are fastest.
  void use_channels_last() {
    for (const torch::Tensor& weight : parameters()) {
      if (weight.dim() == 4) weight.set_data(weight.contiguous(at::MemoryFormat::ChannelsLast));
    }
  }

  ConvNorm stem;
  sw::MaxPool2d pool{nn::MaxPool2dOptions(3).stride(2).padding(1)};
  std::vector<std::shared_ptr<BasicBlock>> blocks;
  sw::Linear head{nullptr};
};

}  // namespace resnet
