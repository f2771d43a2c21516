# Yoon and Lee's Flowers-102, in class folders, with a searched crop schedule.
method: dino
data:
  source: data/flowers102/train
  test: data/flowers102/test
  image_size: 224
  load_size: 256
  holdout: 0.2
params:
  crop_schedule: searched
  low_1: {low: 0.15, high: 0.35}
  high_4: {low: 0.1, high: 0.4}
  share_1: {low: 0.5, high: 4, log: true}
  share_4: {low: 0.5, high: 4, log: true}
  lr: {low: 1e-4, high: 2e-3, log: true}
  batch_size: 64
search: {budget: 18}
resources: {cpus: 4}
