# examples/contrastive.cpp: every rank holds both towers and a part of the batch.
parallel:
  data: auto
