# All ranks split every layer, however many there are.
parallel:
  tensor: auto
