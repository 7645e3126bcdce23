# Every rank keeps its share of the weights, gradients and optimizer state. Backward gathers each
# weight again, so this needs the least memory.
parallel:
  data: auto
  zero: 3
