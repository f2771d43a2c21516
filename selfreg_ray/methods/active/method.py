import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from selfreg_ray.methods import (
    BackboneName,
    BackboneSettings,
    Context,
    Evaluation,
    Images,
    InputError,
    Method,
    Model,
    Modes,
    Role,
    Step,
    Variant,
    derive_seed,
    linear_range,
    log_range,
    one_of,
    pretrained_start,
    setting,
)
from selfreg_ray.methods.active.classifier import FeatureClassifier
from selfreg_ray.methods.active.features import Features, FeatureTable
from selfreg_ray.methods.active.heads import head_tensors, shapes_of

PAPER_K = 5
_SVM, _FOREST, _BAYES = ({"classifier": name} for name in ("svm", "forest", "naive_bayes"))


class ActiveSettings(BackboneSettings):
    epochs: int = setting(20, "Rounds of selection. Each ends with a score.", ge=1)
    backbone: BackboneName = setting("vgg16.tv_in1k", "The frozen network for image features.")
    selection: Literal["captions", "random"] = setting(
        "captions", "How images are chosen. random takes as many of each class as captions does."
    )
    random_share: float = setting(
        0,
        "Share of the images that captions choose which are drawn at random instead.",
        ge=0,
        le=1,
        search=one_of(0, 0.25, 0.5, 0.75, 1),
    )
    k: int = setting(
        PAPER_K,
        "Images for each ordered pair of classes at a time.",
        ge=1,
        search=linear_range(1, 20),
    )
    vocabulary: int = setting(3000, "Words that TF-IDF keeps.", ge=1, search=log_range(500, 5000))
    same_class: bool = setting(False, "Also pair each class with itself, as an ablation.")
    initial: int = setting(10, "Random images of each class to start from.", ge=1)
    round_size: int | None = setting(
        None, "Images that a round adds. Default: 5 for each ordered pair of classes.", ge=1
    )
    folds: int = setting(5, "Folds of the cross-validation.", ge=2)
    classifier: Literal["svm", "forest", "naive_bayes"] = setting(
        "svm", "What is fitted to the features.", search=one_of("svm", "forest", "naive_bayes")
    )
    gamma: float = setting(1e-5, "The RBF kernel's.", gt=0, when=_SVM, search=log_range(1e-6, 1e-2))
    penalty: float = setting(1, "The SVM's C.", gt=0, when=_SVM, search=log_range(0.1, 100))
    trees: int = setting(100, "Trees.", ge=1, when=_FOREST, search=linear_range(50, 500))
    smoothing: float = setting(
        1e-9, "Variance added to each feature.", gt=0, when=_BAYES, search=log_range(1e-11, 1e-3)
    )


class ActiveLearning(Method[ActiveSettings]):
    """Chooses which images to train on by their captions, which the classifier never sees."""

    settings_type = ActiveSettings
    roles: ClassVar = {**Features.roles, "test": Role(labels="required", required=False)}
    keeps_last = True
    accuracies: Tensor

    def __init__(self, settings: ActiveSettings, context: Context) -> None:
        super().__init__(settings, context)
        from sklearn.model_selection import StratifiedKFold

        self.images, self.epoch_size = context.labelled("source"), 1
        self.features = context.stage("features", FeatureTable).table.cpu().numpy()
        # The budget is the first trial's: left free, it would only reward more data.
        plan, classes = self.reference, len(self.images.classes)
        if classes < 2 or np.bincount(self.images.labels).min() < plan.folds:
            raise InputError(f"data.source: needs two classes or more, of {plan.folds} images each")
        added = plan.round_size or classes * (classes - 1) * PAPER_K
        self.sizes = [classes * plan.initial + added * (r + 1) for r in range(settings.epochs)]
        splitter = StratifiedKFold(plan.folds, shuffle=True, random_state=context.search_seed)
        # The copies of an image go into its fold.
        kept, original = self.images.originals()
        held = [
            np.isin(original, fold) for _, fold in splitter.split(kept, self.images.labels[kept])
        ]
        self.folds = [(np.flatnonzero(~fold), np.flatnonzero(fold)) for fold in held]
        self.register_buffer("accuracies", torch.zeros(settings.epochs, dtype=torch.float64))

    @functools.cached_property
    def orders(self) -> list[np.ndarray]:
        """Selection ignores the classifier, so each fold's order is worked out once."""
        return [self.order(training) for training, _ in self.folds]

    def order(self, pool: np.ndarray) -> np.ndarray:
        """The images of `pool`, in the order that they are chosen."""
        from selfreg_ray.methods.active import selection

        settings, labels = self.settings, self.images.labels[pool]
        assert self.images.captions is not None
        rng = np.random.default_rng(derive_seed(self.context.seed, "selection", int(pool.sum())))
        start = selection.initial_items(labels, self.reference.initial, rng)
        vectors = selection.caption_vectors(
            self.images.captions[pool].tolist(), settings.vocabulary
        )
        order = selection.caption_order(
            vectors, labels, start, settings.k, self.sizes[-1], settings.same_class
        )
        if share := 1 if settings.selection == "random" else settings.random_share:
            order = selection.random_like(order, len(start), labels, rng, share)
        return pool[order]

    def fit(self, rows: np.ndarray) -> Any:
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.naive_bayes import GaussianNB
        from sklearn.svm import SVC

        settings, threads = self.settings, torch.get_num_threads()
        classifier = {
            "svm": SVC(C=settings.penalty, gamma=settings.gamma),
            "forest": RandomForestClassifier(
                settings.trees, random_state=self.context.seed, n_jobs=threads
            ),
            "naive_bayes": GaussianNB(var_smoothing=settings.smoothing),
        }[settings.classifier]
        return classifier.fit(self.features[rows], self.images.labels[rows])

    def step(self, step: Step) -> dict[str, Tensor]:
        """One round: workers share the folds."""
        workers, size = step.workers, self.sizes[step.epoch]
        mine = [
            self.fit(self.orders[fold][:size]).score(self.features[held], self.images.labels[held])
            for fold, (_, held) in enumerate(self.folds)
            if fold % workers.count == workers.rank
        ]
        found = sorted(score for shard in workers.gather_objects(mine) for score in shard)
        self.accuracies[step.epoch] = sum(found) / len(found)
        return {}

    def evaluate(self, epoch: int) -> Evaluation:
        return Evaluation(
            {
                "mean_accuracy": float(self.accuracies[: epoch + 1].mean()),
                "accuracy": float(self.accuracies[epoch]),
                "images": len(self.orders[0][: self.sizes[epoch]]),
            }
        )

    def pictures(self) -> dict[str, Tensor]:
        first = len(self.images.classes) * self.reference.initial
        chosen = self.orders[0][first:][:16] if len(self.orders[0]) > first else self.orders[0][:16]
        return {"first_chosen": self.images.take(chosen, self.context.device)[None]}

    def export(self) -> Model:
        """Chosen from, and fitted to, all of the source."""
        rows, table = (
            self.order(np.arange(len(self.images))),
            self.context.stage("features", FeatureTable),
        )
        tensors = head_tensors(self.settings.classifier, self.fit(rows))
        names, labels = self.images.names, self.images.labels
        network: dict[str, Any] = {k: v for k, v in table.config.items() if k != "rows"}
        model = FeatureClassifier(
            **network,
            classes=self.images.classes,
            head=self.settings.classifier,
            shapes=shapes_of(tensors),
            selected=[(names[row], int(labels[row])) for row in rows],
        )
        model.backbone.load_state_dict(table.backbone.state_dict())
        model.head.load_state_dict(tensors)
        return model

    @classmethod
    def objectives(cls, data: Mapping[str, Images]) -> Modes:
        return {"mean_accuracy": "max", "accuracy": "max"}

    @classmethod
    def starter(cls, has_gpu: bool) -> dict[str, object]:
        return {"backbone": pretrained_start(has_gpu)}

    @classmethod
    def stages(cls, settings: ActiveSettings, reference: ActiveSettings) -> list[Variant]:
        network = settings.model_dump(
            include={"backbone", "backbone_args", "pretrained", "weights"}
        )
        return [Variant("features", BackboneSettings(**network, epochs=1), "features")]

    @classmethod
    def baseline(cls, settings: ActiveSettings) -> Variant:
        return Variant("random selection", settings.model_copy(update={"selection": "random"}))
