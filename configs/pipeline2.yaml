# Two pipeline stages. Any further ranks hold more copies of the model.
parallel:
  pipeline: 2
  pipeline_schedule: zero_bubble
