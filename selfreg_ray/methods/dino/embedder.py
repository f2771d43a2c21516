"""The model that is a backbone alone."""

from torch import Tensor, nn

from selfreg_ray.methods import Backbone, Images, LabelledImages, Model, Role
from selfreg_ray.methods.dino.probes import knn_accuracy, linear_accuracy

REFERENCE_IMAGES = 100_000


class Embedder(Model):
    """Its file has timm's own keys, so `timm.create_model(..., checkpoint_path=...)` loads it."""

    output = "features"
    test_role = Role(labels="required")
    test_mode = "max"

    def __init__(self, *, backbone: str, backbone_args: dict[str, object], **sizes: int) -> None:
        super().__init__(backbone=backbone, backbone_args=backbone_args, **sizes)
        self.backbone = Backbone(backbone, backbone_args, None, self.image_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(self.prepare(images))

    def embed(self, images: Tensor) -> Tensor:
        return self(images)

    def weights(self) -> nn.Module:
        return self.backbone.body

    def evaluate(self, images: Images, reference: Images | None) -> dict[str, float]:
        """Without a labelled reference, one half of `images` is probed with the other."""
        assert isinstance(images, LabelledImages)
        if not isinstance(reference, LabelledImages):
            reference, images = images.split(0.5, seed=0)
        reference = reference.sample(REFERENCE_IMAGES)
        known, asked = (self.outputs(part).to(self.device) for part in (reference, images))
        arguments = (known, reference.labels, asked, images.labels)
        return {
            "knn_accuracy": knn_accuracy(*arguments),
            "linear_accuracy": linear_accuracy(*arguments),
        }
