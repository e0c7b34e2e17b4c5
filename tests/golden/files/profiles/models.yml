classifier:
  layers: 8
  parameters_in: 17
  parameters_out: [127, 64, 191, 64, 17, 9, 25, 3]
  mem_MB: [0.0048, 0.0003, 0.0006, 0.0005, 0.0009, 0.0003, 0.0006, 0.001]
