# All ranks split every layer. With `tensor: 2`, further ranks hold further copies of the model.
parallel:
  tensor: auto
