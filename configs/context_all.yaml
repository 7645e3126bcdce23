# All ranks split the tokens of each sequence. Give a language model `--context-group context`.
parallel:
  axes: {context: auto}
  groups:
    batch: [data, context]
