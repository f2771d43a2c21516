# Kim and Park's six generators, from horses to zebras, scored on the Weizmann horses' masks.
method: cyclegan
data:
  source: data/horse2zebra/trainA
  target: data/horse2zebra/trainB
  validation: data/weizmann_horse_db
  image_size: 256
  load_size: 286
params:
  generator: {choices: [omega, resnet, unet]}
  residual: {choices: [true, false]}
search: {trials: 6, objective: [background, kid]}
resources: {cpus: 2}
