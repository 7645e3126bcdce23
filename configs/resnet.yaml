# ./run resnet: each image is cut into rows `h` and columns `w` of tiles. Four ranks are 2 x 2.
parallel:
  axes: {h: 2, w: auto}
  groups:
    tiles: [h, w]
    batch: [data, h, w]
