# Caption-guided selection on two cores, with no download. The images are scikit-learn's
# handwritten digits; their captions are generated, and say where the ink is.
method: active
data:
  source: generated://captioned-digits
  test: generated://digits
  image_size: 32
params:
  random_share: {choices: [0, 0.5, 1]}
  k: {low: 1, high: 3}
  classifier: {choices: [svm, forest, naive_bayes]}
  gamma: {low: 1e-3, high: 0.3, log: true}
  penalty: {low: 1, high: 100, log: true}
  trees: {low: 20, high: 60}
  smoothing: {low: 1e-9, high: 1e-1, log: true}
  epochs: 5
  initial: 2
  round_size: 90
  backbone: small_cnn
search: {trials: 20}
