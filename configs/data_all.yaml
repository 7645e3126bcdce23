# Every rank is a whole copy of the model, however many there are.
parallel:
  data: auto
