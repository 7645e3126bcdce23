# examples/tiles.cpp: images are cut into 2 x 2 tiles, and two ranks split the MLP of each tile.
# Eight ranks, or any multiple for more copies of the model.
parallel:
  data: auto
  tensor: 2
  axes: {h: 2, w: 2}
  groups:
    spatial: [h, w]
    batch: [data, h, w]
