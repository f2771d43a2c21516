"""skada's methods on the probe's features, chosen by each of skada's label-free scorers."""

import warnings

import numpy as np
import skada
from skada import metrics
from sklearn.linear_model import LogisticRegression

from benchmarks.photos import features

SCORERS = {
    "prediction_entropy": metrics.PredictionEntropyScorer,
    "neighbourhood_density": metrics.SoftNeighborhoodDensity,
    "importance_weighted": metrics.ImportanceWeightedScorer,
    "deep_embedded": metrics.DeepEmbeddedValidation,
    "mix_val": metrics.MixValScorer,
    "ma_no": metrics.MaNoScorer,
}


def _adapters():
    """The families of skada's benchmark, each with a few values of its main setting."""
    yield []
    yield [skada.CORALAdapter()]
    yield [skada.LinearOTMappingAdapter(reg=1e-3)]
    yield from ([skada.SubspaceAlignmentAdapter(n, 0)] for n in (32, 128))
    yield from ([skada.EntropicOTMappingAdapter(reg_e=r, tol=1e-5)] for r in (0.03, 0.1))
    yield [skada.ClassRegularizerOTMappingAdapter(reg_e=0.05, max_iter=3, tol=1e-5)]
    yield [skada.DiscriminatorReweightAdapter()]
    yield [skada.NearestNeighborReweightAdapter(laplace_smoothing=True)]
    yield [skada.OTLabelPropAdapter(reg=0.05)]


def accuracies(source, target):
    """For each scorer, the target accuracy of its choice; and that of the best of all."""
    (known, labels), (asked, truth) = features(source, target)
    x = np.concatenate([known, asked]).astype(float)
    y = np.concatenate([labels, np.full(len(asked), -1)])
    domain = np.where(y < 0, -1, 1)
    # Candidates are fitted on four fifths of the source, since two scorers need held-out labels.
    held = (np.random.default_rng(0).random(len(y)) < 0.2) & (y >= 0)
    scored = held | (y < 0)
    rows = []
    with warnings.catch_warnings(action="ignore"):
        for penalty in (1, 100):
            for adapters in _adapters():
                head = LogisticRegression(C=penalty, max_iter=300).set_fit_request(
                    sample_weight=True
                )
                model = skada.make_da_pipeline(*adapters, head)
                model.fit(x[~held], y[~held], sample_domain=domain[~held])
                row = {
                    name: scorer()(model, x[scored], y[scored], sample_domain=domain[scored])
                    for name, scorer in SCORERS.items()
                }
                model.fit(x, y, sample_domain=domain)
                rows.append(row | {"oracle": float((model.predict(x[y < 0]) == truth).mean())})
    return {
        name: max(rows, key=lambda row: np.nan_to_num(row[name], nan=-np.inf))["oracle"]
        for name in (*SCORERS, "oracle")
    }
