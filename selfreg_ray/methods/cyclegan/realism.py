"""How near translated images come to the target's, on a frozen network's features."""

from collections.abc import Callable

from torch import Tensor

from selfreg_ray.methods import BackboneSettings, Context, Images, digest, frozen_backbone, place
from selfreg_ray.methods.cyclegan import metrics

type Change = Callable[[Tensor], Tensor]


class Realism:
    """KID to held-out target images. Not a module, so its network stays frozen and unsaved."""

    def __init__(
        self,
        settings: BackboneSettings,
        context: Context,
        prepare: Change,
        source: Images,
        real: Images,
    ) -> None:
        self._source = source
        self._network = place(frozen_backbone(settings, context.image_size), context.device)
        real_features = self._features(context, prepare, real)
        # The kernel is not scale-free, and each network's features have a scale of their own.
        self._mean = real_features.mean(0)
        self._scale = (real_features - self._mean).square().mean().sqrt().clamp(min=1e-12)
        self._real = (real_features - self._mean) / self._scale
        self.untranslated = self.distance(context, prepare)

    def distance(self, context: Context, change: Change) -> float:
        """Of the source images, after `change`."""
        features = self._features(context, change, self._source)
        return metrics.kid((features - self._mean) / self._scale, self._real)

    def _features(self, context: Context, change: Change, images: Images) -> Tensor:
        return context.infer(lambda batch: self._network(change(batch)), images)


_latest: dict[str, Realism] = {}


def kept_realism(
    settings: BackboneSettings, context: Context, prepare: Change, source: Images, real: Images
) -> Realism:
    """All trials of a search have the same, so a process makes it once.

    A file of weights may change between searches, and workers must all compute together.
    """
    sizes = context.image_size, context.load_size, str(context.device)
    key = digest(settings.model_dump(mode="json"), sizes, source.content_key(), real.content_key())
    if key not in _latest or settings.weights or context.workers.count > 1:
        _latest.clear()
        _latest[key] = Realism(settings, context, prepare, source, real)
    return _latest[key]
