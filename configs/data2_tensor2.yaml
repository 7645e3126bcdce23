# Four ranks: two copies of the model, each split in two.
parallel:
  data: 2
  tensor: 2
  timeout_seconds: 120
