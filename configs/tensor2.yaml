# Two ranks split every layer. Further ranks, if any, hold further copies of the model.
parallel:
  tensor: 2
