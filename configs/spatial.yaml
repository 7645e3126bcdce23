# Images are cut into 2 x 2 tiles. Four ranks, or any multiple for more copies of the model.
parallel:
  data: auto
  tensor: 1
  axes: {h: 2, w: 2}
  groups:
    spatial: [h, w]
