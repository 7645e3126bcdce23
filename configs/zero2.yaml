# Every rank keeps its share of the weights, gradients and optimizer state. A step gathers each
# weight once, and keeps it until backward.
parallel:
  data: auto
  zero: 2
