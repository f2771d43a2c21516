from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfreg_ray.data.shared import SharedBatches
from selfreg_ray.methods.adain.losses import adain, statistics, style_loss
from selfreg_ray.methods.adain.networks import Stylizer
from selfreg_ray.methods.context import infer
from selfreg_ray.methods.selfreg.method import Restyler, self_regularization
from tests.support import GOLDEN, built, close, drive, same, state, tensor, tiny, weights


def stylizer(encoder="random", depth=3, unpool=True):
    return Stylizer(
        encoder=encoder, depth=depth, width=4, unpool=unpool, image_size=16, load_size=16
    )


def test_adain_matches_the_worked_example():
    given, expected = GOLDEN["adain"].values()
    content, style = tensor(given["content"]), statistics(tensor(given["style"]))
    close(style.mean[..., 0, 0], expected["style_mean"])
    close(style.std[..., 0, 0], expected["style_std"])
    close(adain(content, style), expected["output"])
    close(adain(content, style, 0.5), expected["output_alpha_0_5"])
    close(style_loss([statistics(content)], [style]), expected["style_loss_one_layer"])


def test_regularization_matches_the_worked_example():
    given, expected = GOLDEN["l_reg"].values()
    clean, restyled = (
        tensor(given[f"features_{k}"]).requires_grad_() for k in ("clean", "stylised")
    )
    logits, labels = tensor(given["logits_stylised"]), torch.tensor(given["labels"])
    task, distance = self_regularization(clean, restyled, logits, labels)
    close(task, expected["l_task"])
    close(distance, expected["l_reg"])
    close(task + given["lambda_reg"] * distance, expected["total"])
    distance.backward()
    close(clean.grad, expected["grad_clean"])
    close(-restyled.grad, expected["grad_clean"])


@given(st.integers(0, 1000), st.integers(3, 9), st.integers(3, 9))
def test_adain_gives_the_style_its_statistics(seed, height, width):
    generator = torch.Generator().manual_seed(seed)
    content, style = torch.randn(2, 2, 3, height, width, generator=generator).double()
    wanted = statistics(3 * style + 1)
    found = statistics(adain(content, wanted))
    close(found.mean, wanted.mean)
    close(found.std, wanted.std, 1e-2)
    close(adain(content, statistics(content)), content)
    assert adain(torch.ones_like(content), wanted).isfinite().all()


@pytest.mark.parametrize("unpool", [True, False])
@pytest.mark.parametrize("size", [(17, 23), (16, 16), (9, 30)])
def test_odd_sizes_survive(unpool, size):
    model, images = stylizer(unpool=unpool), torch.rand(2, 3, *size)
    assert model.restyle(images, model.style_of(images)[-1]).shape == images.shape


def test_unpooling_restores_maxima_and_breaks_ties_by_reading_order():
    model = stylizer(depth=2)
    pool = next(m for m in model.encoder.features if isinstance(m, torch.nn.MaxPool2d))
    unpool = next(m for m in model.decoder.layers if isinstance(m, torch.nn.MaxUnpool2d))
    features = torch.tensor([[1.0, 2, 5, 5], [4, 3, 5, 5]]).expand(2, 3, 2, 4)
    for layout in (torch.contiguous_format, torch.channels_last):
        restored = unpool(*pool(features.contiguous(memory_format=layout)), (2, 4))
        assert restored[1, 2].tolist() == [[0, 0, 5, 0], [4, 0, 0, 0]]


@pytest.mark.parametrize("name", ["vgg16", "vgg19"])
def test_encoder_is_vgg_up_to_relu4_1(name):
    from torchvision.models import vgg

    from selfreg_ray.methods.weights import load_weights

    reference = vgg.make_layers(vgg.cfgs["D" if name == "vgg16" else "E"])
    for layer in reference:
        layer.padding_mode = "reflect"
    encoder = stylizer(name, 4).encoder
    load_weights(
        encoder, {f"features.{k}": v for k, v in reference.state_dict().items()}, name, part=True
    )
    images = torch.rand(1, 3, 16, 16)
    for level, end in zip(
        encoder(images)[0], (2, 7, 12, 19 if name == "vgg16" else 21), strict=True
    ):
        torch.testing.assert_close(level, reference[:end](images))


def test_frozen_weights_never_move():
    loop = built(tiny("adain"), "adain")
    before = state(loop.method.model.encoder), state(loop.method.model.decoder)
    list(loop)
    assert same(state(loop.method.model.encoder), before[0])
    assert not same(state(loop.method.model.decoder), before[1])
    loop = built(tiny("selfreg"))
    before = state(loop.method.restyle.stylizer)
    list(loop)
    assert same(state(loop.method.restyle.stylizer), before)


def test_the_ablation_keeps_the_clean_pass_for_batch_norm():
    loops = [built(tiny("selfreg", lambda_reg=weight), f"run{weight}") for weight in (0, 1)]
    for loop in loops:
        loop.step(0)
    assert same(*(dict(loop.method.named_buffers()) for loop in loops))
    assert not same(*(dict(loop.method.named_parameters()) for loop in loops))


def test_each_decoder_is_trained_once():
    spec = tiny(
        "selfreg", {"trials": 6}, lambda_s={"choices": [1, 10]}, lambda_reg={"choices": [0, 1, 2]}
    )
    run = drive(spec)
    assert len(run.trials) == 6
    assert sorted(r.settings["lambda_s"] for r in run.records.values() if r.kind == "stage") == [
        1,
        10,
    ]
    assert len({trial.stages["scoring_decoder"] for trial in run.trials}) == 1


def test_trials_share_restyled_batches_without_changing_a_result(monkeypatch):
    monkeypatch.setenv("SELFREG_CACHE", "first")
    alone = drive(tiny("selfreg", lr=0.02), "alone")
    monkeypatch.setenv("SELFREG_CACHE", "second")
    drive(tiny("selfreg", lr=0.01), "earlier")
    calls, restyle = [], Restyler.__call__
    monkeypatch.setattr(Restyler, "__call__", lambda *given: calls.append(1) or restyle(*given))
    for number, (change, restyles) in enumerate(
        [
            ({}, 0),
            ({"flip": True}, 12),
            ({"alpha": 0.5}, 12),
            ({"lambda_s": 3}, 12),
            ({"batch_size": 4}, 12),
        ]
    ):
        loop = built(tiny("selfreg", lr=0.02, **change), f"run{number}")
        for index in range(12):
            loop.step(index)
        assert len(calls) == restyles
        calls.clear()
    assert same(weights(drive(tiny("selfreg", lr=0.02), "sharing")), weights(alone))


def test_scoring_restyles_once_and_gives_the_images_of_the_scoring_decoder(monkeypatch):
    monkeypatch.setenv("SELFREG_CACHE", "cache")
    monkeypatch.setattr("selfreg_ray.methods.context.inference_batch", lambda side: 8)
    first, second = (built(tiny("selfreg", lr=lr), f"run{lr}").method.eval() for lr in (0.1, 0.2))
    assert first.restyle.bank is second.restyle.bank
    expected = infer(first.scoring_restyler, first.held_out, first.context.workers)
    assert len(expected) > 16
    assert len(expected) % 8
    first.evaluate(0)
    other = built(tiny("selfreg", alpha=0.5), "other").method
    assert other.scoring_restyler.key(other.held_out) != first.scoring_restyler.key(first.held_out)
    monkeypatch.setattr(Restyler, "__call__", None)
    close(infer(second._restyle_held_out, second.held_out, second.context.workers), expected, 0.002)


def test_a_damaged_shared_batch_is_made_again(monkeypatch):
    monkeypatch.setenv("SELFREG_CACHE", "cache")
    images = torch.rand(2, 3, 4, 4)
    first = SharedBatches("key").get(1, images, lambda: images)
    close(first, images, 0.5 / 255 + 1e-7)
    assert torch.equal(SharedBatches("key").get(1, images, None), first)
    file = Path("cache/artifacts/key/batches")
    file.write_bytes(file.read_bytes()[:-9])
    assert torch.equal(SharedBatches("key").get(1, images, lambda: images), first)
