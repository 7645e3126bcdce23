# Every rank is a copy of the model, and keeps its share of the optimizer's state.
parallel:
  data: auto
  zero: 1
