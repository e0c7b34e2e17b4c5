alpha:
  mem_MB: 100.0
  bw_Mbps: 10000.0
  model_profiles:
    classifier:
    - dtype: torch.float32
      batch_size: 10
      time_s: [0.0008678, 0.0001979, 0.000236, 0.0001912, 0.0006205, 0.0001561, 0.0002012,
        0.0002242]
beta:
  mem_MB: 100.0
  bw_Mbps: 10000.0
  model_profiles:
    classifier:
    - dtype: torch.float32
      batch_size: 10
      time_s: [0.0008506, 0.0001982, 0.0002284, 0.0001874, 0.000611, 0.0001545, 0.0001995,
        0.0002207]
