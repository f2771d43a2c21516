import functools
import itertools
import random

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import selfreg_ray
from selfreg_ray.methods.cyclegan import metrics
from selfreg_ray.methods.cyclegan.layers import InstanceNorm, ToRGB, bounded
from selfreg_ray.methods.cyclegan.networks import Discriminator, Generator
from selfreg_ray.methods.cyclegan.pool import ImagePool
from selfreg_ray.planning.preparation import prepare
from selfreg_ray.spec.load import load_spec
from tests.support import GOLDEN, built, close, drive, picture, same, state, tensor, tiny

KINDS = ("omega", "resnet", "unet")


def test_background_metric_matches_the_worked_example():
    given, expected = GOLDEN["cie76_background"].values()
    before, after = (tensor(given[k]).permute(2, 0, 1)[None] / 255 for k in ("before", "after"))
    close(metrics.to_lab(before)[0].permute(1, 2, 0), expected["lab_before"])
    difference = metrics.delta_e(before, after)
    close(difference[0], expected["delta_e"])
    rows = metrics.preservation(difference, torch.tensor([given["foreground"]]))
    close(rows[0, :-1], expected["ratio"])
    scores = metrics.summarise(rows, "background")
    close(scores["background"], expected["mean_ratio"])
    close(scores["foreground_change"], expected["foreground_mean_delta_e"])


def test_background_metric_is_monotone_and_ignores_the_foreground():
    difference, masks = 12 * torch.rand(3, 8, 8), torch.rand(3, 8, 8) < 0.4
    masks[2] = True
    rows = metrics.preservation(difference, masks)[:, :-1]
    assert (rows[:2].diff() >= 0).all()
    assert torch.equal(metrics.preservation(difference + 50 * masks, masks)[:2, :-1], rows[:2])
    scores = metrics.summarise(metrics.preservation(difference, masks), "background")
    close(scores["background"], rows[:2].mean(), 1e-6)


def test_kid_is_the_unbiased_mmd():
    from sklearn.metrics.pairwise import polynomial_kernel

    one, other = torch.randn(5, 4).double(), torch.randn(7, 4).double() + 1

    def within(points):
        kernel = polynomial_kernel(points)
        return np.mean([kernel[pair] for pair in itertools.permutations(range(len(points)), 2)])

    close(
        metrics.kid(one, other),
        within(one) + within(other) - 2 * polynomial_kernel(one, other).mean(),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("residual", [True, False])
def test_generators_stay_in_range_and_treat_each_image_alone(kind, residual):
    generator, images = Generator(kind, residual, 4, 2, 1), 2 * torch.rand(3, 3, 16, 16) - 1
    assert torch.equal(generator(images), images) == residual
    for parameter in generator.parameters():
        parameter.data.normal_(std=0.4)
    output = generator(images)
    assert output.shape == images.shape
    assert output.abs().max() <= 1
    torch.testing.assert_close(generator(images[:1]), output[:1], atol=1e-3, rtol=0)
    for parameter in generator.parameters():
        parameter.data.zero_()
    assert torch.equal(generator(images), images if residual else 0 * images)


@pytest.mark.parametrize("shape", [(1, 4, 20, 20), (3, 5, 17, 30), (2, 3, 4, 6)])
def test_fast_layers_give_the_outputs_and_gradients_of_torchs_own(shape):
    features = torch.randn(shape).double().contiguous(memory_format=torch.channels_last)
    last = ToRGB(shape[1]).double()
    for ours, reference in (
        (InstanceNorm(shape[1]), torch.nn.InstanceNorm2d(shape[1])),
        (last, functools.partial(torch.nn.Conv2d.forward, last)),
    ):
        inputs = [features.requires_grad_(), *ours.parameters()]
        found, expected = ours(features), reference(features)
        direction = torch.randn(expected.shape).double()
        torch.testing.assert_close(
            [found, *torch.autograd.grad(found, inputs, direction)],
            [expected, *torch.autograd.grad(expected, inputs, direction)],
        )


def test_a_clamped_pixel_gets_only_gradients_that_lead_back():
    pixels = torch.tensor([-3, -3, 0.3, 0.3, 2, 2], requires_grad=True)
    output = bounded(pixels)
    output.backward(torch.tensor([1.0, -1] * 3))
    assert torch.equal(output, pixels.clamp(-1, 1))
    assert pixels.grad.tolist() == [0, -1, 1, -1, 1, 0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("residual", [True, False])
def test_only_a_residuals_last_layer_learns_slowly_and_moments_keep_their_order(kind, residual):
    spec = tiny("cyclegan", generator=kind, residual=residual)
    del spec["params"]["blocks"]
    method = built(spec).method
    method.schedule(0)
    rates = {p: g["lr"] for g in method.generator_optimizer.param_groups for p in g["params"]}
    assert list(map(id, rates)) == list(map(id, method.model.parameters()))
    slow = [parameter for parameter, rate in rates.items() if rate < 2e-4]
    assert [p.shape[kind == "unet"] for p in slow] == [3, 3] * residual


def _judging(name="test_resnet"):
    torch.save(timm.create_model(name).state_dict(), "discriminator.pth")
    return {"discriminator_backbone": name, "discriminator_weights": "discriminator.pth"}


def test_feature_discriminators_teach_the_generators_and_save_only_their_heads():
    loop = built(tiny("cyclegan", lambda_cyc=0, discriminator_lr=1e-3, **_judging()))
    method, images = loop.method, torch.rand(2, 3, 16, 16)
    before = method.discriminators[0].maps(images)
    loop.step(0)
    assert [features.shape[2] for features in before] == [4, 2]
    assert all(map(torch.equal, before, method.discriminators[0].maps(images)))
    assert not torch.equal(method.model.to_target(images), images)
    assert all(".heads." in name for name in method.discriminators.state_dict())
    assert method.discriminator_optimizer.param_groups[0]["lr"] == 1e-3


def test_a_network_cannot_both_teach_and_score():
    same_network = {"kid_backbone": "test_resnet", "kid_weights": "discriminator.pth"}
    with pytest.raises(selfreg_ray.InputError, match="fool the network that scores"):
        built(tiny("cyclegan", **_judging(), **same_network))


def test_a_discriminator_backbone_needs_feature_maps():
    with pytest.raises(selfreg_ray.InputError, match="no fine feature maps"):
        built(tiny("cyclegan", discriminator_backbone="small_cnn", kid_backbone="test_resnet"))


def test_networks_have_the_published_sizes():
    with torch.device("meta"):
        sizes = [
            sum(p.numel() for p in Generator(*shape).parameters()) / 1e6
            for shape in (
                ("omega", True, 32, 4, 3),
                ("resnet", False, 64, 2, 9),
                ("unet", False, 64, 8, 1),
            )
        ]
        assert Discriminator(64, 3)(torch.empty(1, 3, 256, 256)).shape == (1, 1, 30, 30)
    assert [round(size, 1) for size in sizes] == [10.6, 11.4, 54.4]


def test_three_generator_calls_give_the_six_calls_losses():
    method = built(tiny("cyclegan")).method
    for parameter in method.model.parameters():
        parameter.data.normal_(std=0.05)
    a, b = 2 * torch.rand(2, 2, 3, 16, 16) - 1
    g, f, (discriminator_a, discriminator_b) = (
        method.model.to_target,
        method.model.to_source,
        method.discriminators,
    )
    found = method.generator_losses(a, b)
    close(
        found["adversarial"],
        ((discriminator_b(g(a)) - 1) ** 2).mean() + ((discriminator_a(f(b)) - 1) ** 2).mean(),
        1e-4,
    )
    close(found["cycle"], (f(g(a)) - a).abs().mean() + (g(f(b)) - b).abs().mean(), 1e-4)
    close(found["identity"], (g(b) - b).abs().mean() + (f(a) - a).abs().mean(), 1e-4)


@pytest.mark.parametrize("idle", ["generator", "discriminator"])
def test_each_update_leaves_the_other_side_alone(idle):
    loop = built(tiny("cyclegan"))
    sides = {"generator": loop.method.model, "discriminator": loop.method.discriminators}
    before = {name: state(side) for name, side in sides.items()}
    getattr(loop.method, f"{idle}_optimizer").step = lambda: None
    loop.step(0)
    assert [name for name, side in sides.items() if same(state(side), before[name])] == [idle]
    assert all(parameter.grad is None for parameter in loop.method.parameters())


def test_a_full_pool_swaps_half_of_the_images():
    pool, rng = ImagePool(50, 1), random.Random(0)
    fresh = torch.arange(1050.0).view(-1, 1, 1, 1).expand(-1, 3, 1, 1)
    shown = pool.exchange(fresh, 0, rng)[:, 0, 0, 0]
    assert shown[:50].tolist() == list(range(50))
    assert 450 < (shown < torch.arange(1050)).sum() < 550
    assert (shown <= torch.arange(1050)).all()


def test_rate_decays_over_the_last_third():
    loop, rates = built(tiny("cyclegan")), []
    for index in (0, 8, 10):
        loop.step(index)
        rates.append(loop.method.discriminator_optimizer.param_groups[0]["lr"])
    close(rates, [2e-4, 2e-4, 1e-4])


def test_without_masks_it_scores_the_whole_image_and_translates_either_way():
    unmasked = {"path": "generated://pictures", "limit": 40}
    run = drive(tiny("cyclegan", data={"source": unmasked, "test": unmasked}))
    assert run.manifest.objectives[0].name == run.manifest.test_metric.name == "unchanged"
    model = selfreg_ray.load_model(run.export("model"))
    picture("in/a.png", 0, side=5)
    there, back = (model.predict("in", f"out{r}", reverse=r)[0]["output"] for r in (False, True))
    assert Image.open(there).size == Image.open(back).size == (5, 5)
    assert Image.open(there).tobytes() != Image.open(back).tobytes()


def test_a_folder_of_mixed_sizes_is_translated_as_each_image_alone():
    model = selfreg_ray.load_model(drive(tiny("cyclegan", lr=0.02)).export("model"))
    sides = [20] * 18 + [9, 20, 600, 600]
    for number, side in enumerate(sides):
        picture(f"in/{number:02d}.png", number, side=side)
    rows = model.predict("in", "out")
    assert [Image.open(row["output"]).width for row in rows] == sides
    for number, row in enumerate(rows):
        alone = model.predict(row["path"], f"alone-{number}")[0]
        close(*(np.float32(Image.open(made["output"])) for made in (row, alone)), 1)


@pytest.mark.parametrize(("objective", "grace"), [("background", 2), ("kid", 0)])
def test_only_an_objective_that_rewards_idleness_delays_the_first_pause(objective, grace):
    search = prepare(load_spec(tiny("cyclegan", {"objective": objective})), "spec")
    assert search.trial_records(search.starts[0], "0000")[-1].grace == grace
