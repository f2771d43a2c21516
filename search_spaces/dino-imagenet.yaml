# Yoon and Lee's 100-epoch ImageNet comparison, with ViT-S/16 on eight cards a trial.
# The decoded images exceed the default cache, so they stream, unless SELFREG_CACHE_GIB is 260.
method: dino
data:
  source: data/imagenet/train
  test: data/imagenet/val
  image_size: 224
  load_size: 256
params:
  crop_schedule: {choices: [paper_0.2, paper_0.3, plain]}
  epochs: 100
  warmup: 0.1
  batch_size: 512
search: {trials: 3, prune: false, confirm: 0}
resources: {workers: 8, cpus: 8, gpus: 1}
