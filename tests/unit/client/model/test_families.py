"""Each family against its library's own model, which is loaded apart from ours."""

import open_clip
import pytest
import timm
import torch
import transformers as hf
from PIL import Image

from families import EXTRACTORS, VIRCHOW, VITS
from fedprompt.client.model.backbone import l2_normalize
from fedprompt.client.model.device import Device
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder, LayerPooling
from fedprompt.common.settings.wording import WordingSettings
from learning import samples_of
from models import load

WITH_TEXT = ["clip", "siglip", "siglip2"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda name: (
        root / name if (root / name).exists() else (VITS | EXTRACTORS)[name](root / name)
    )


def library(name, folder, size=32):
    """Its model, and a function from pixels to features."""
    if name.startswith("open-clip"):
        model = open_clip.create_model(f"local-dir:{folder}").eval()
        return model, model.encode_image
    if "architecture" in (folder / "config.json").read_text().replace("architectures", ""):
        card = {"virchow": VIRCHOW, "h0": VIRCHOW, "uni": {"init_values": 1e-5}}.get(name, {})
        model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0, **card)
        if size != 32:
            model.set_input_size((size, size))
        return model.eval(), (lambda x: model(x)[:, 0]) if name == "virchow" else model
    kind = hf.CLIPVisionModelWithProjection if name == "clip-vision" else hf.AutoModel
    model, free = kind.from_pretrained(folder).eval(), {"interpolate_pos_encoding": True}

    def features(pixels):
        if name == "siglip2":
            plain = {"do_resize": False, "do_rescale": False, "do_normalize": False}
            cut = hf.Siglip2ImageProcessor(patch_size=8, max_num_patches=100, **plain)
            return model.get_image_features(**cut(list(pixels), return_tensors="pt")).pooler_output
        if name in WITH_TEXT:
            return model.get_image_features(pixels, **free).pooler_output
        if name in ("vit", "deit"):
            return model(pixels, **free).last_hidden_state[:, 0]
        if name == "clip-vision":
            return model(pixels, **free).image_embeds
        return model(pixels).pooler_output.flatten(1)

    return model, features


def blocks_of(model, tower):
    """The blocks of the image tower or the text tower."""
    found = [
        module
        for path, module in model.named_modules()
        if path.split(".")[-2:-1] in (["layer"], ["layers"], ["blocks"], ["resblocks"])
        and path.startswith(("text", "transformer")) == (tower == "text")
    ]
    assert len(found) == 3
    return found


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def seeded(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(
    ("name", "size"),
    [(name, size) for name in VITS for size in (32, 48) if size == 32 or "open-clip" not in name],
)
def test_without_prompts_both_modes_equal_the_library(folders, name, size):
    backbone, pixels = load(folders(name), image_size=size), seeded(3, 3, size, size)
    backbone.verify()
    tower, expected = backbone.image, library(name, folders(name), size)[1](pixels)
    frozen, no_prompts = tower.frozen_pass(pixels, torch.float), torch.zeros(1, 1, 0, tower.width)
    close(frozen.features, expected)
    close(tower.full(pixels, no_prompts)[0], expected)
    close(tower.read_only(frozen.context, no_prompts, frozen.features)[0], expected)


@pytest.mark.parametrize("name", VITS)
def test_pooled_prompts_move_the_frozen_features_of_each_image_alone(folders, name, pictures):
    encoder, samples = ImageEncoder(load(folders(name))), samples_of(pictures, every=30)
    prompts = seeded(len(samples), 2, 2, 3, encoder.backbone.image.width)
    frozen = l2_normalize(encoder.features(samples))
    close(encoder.prompted(samples, prompts[0, :, :, :0], "pooled")[0], frozen)
    together = encoder.prompted(samples, prompts, "pooled")
    for index, (sample, own) in enumerate(zip(samples, prompts, strict=True)):
        close(together[:, index], encoder.prompted([sample], own, "pooled")[:, 0])
    assert (together - frozen).abs().max() > 1e-3


def by_hand(model, features, pixels, prompts):
    """The library's whole pass, with prompts before its tokens, where rotation leaves them out."""
    blocks, count, hooks = blocks_of(model, "image"), prompts.shape[1], []
    norms = [m for path, m in model.named_modules() if path.endswith(("pre_layrnorm", "ln_pre"))]

    def put_in(index, block, arguments, named):
        hidden = arguments[0][:, count:] if index else arguments[0]
        tokens = norms[0](prompts[0]) if norms and not index else prompts[index]
        hidden = torch.cat([tokens.expand(len(hidden), -1, -1), hidden], 1)
        return (hidden, *arguments[1:]), named

    for index, block in enumerate(blocks[: len(prompts)]):
        hook = lambda *given, index=index: put_in(index, *given)  # noqa: E731
        hooks.append(block.register_forward_pre_hook(hook, with_kwargs=True))
    hooks.append(blocks[-1].register_forward_hook(lambda _, __, output: output[:, count:]))
    rotating = [b.attn for b in blocks if hasattr(getattr(b, "attn", None), "num_prefix_tokens")]
    for attention in rotating:
        attention.num_prefix_tokens += count
    result = features(pixels)
    for attention in rotating:
        attention.num_prefix_tokens -= count
    for hook in hooks:
        hook.remove()
    return result


@pytest.mark.parametrize("name", VITS)
def test_full_prompts_equal_tokens_put_into_the_library_by_hand(folders, name):
    tower, pixels = load(folders(name)).image, seeded(2, 3, 32, 32)
    model, features = library(name, folders(name))
    if name == "siglip2":  # Its padding mask would not cover the prompts.
        features = lambda x: unmasked(model, x)  # noqa: E731
    for depth in (1, 2, 3):
        prompts = seeded(2, depth, 2, tower.width).requires_grad_()
        ours = tower.full(pixels, prompts)
        expected = torch.stack([by_hand(model, features, pixels, group) for group in prompts])
        close(ours, expected)
        direction = seeded(*ours.shape)
        (gradient,) = torch.autograd.grad(ours, prompts, direction)
        close(gradient, torch.autograd.grad(expected, prompts, direction)[0])
        assert gradient.abs().amax((2, 3)).min() > 1e-3


def unmasked(model, pixels):
    plain = {"do_resize": False, "do_rescale": False, "do_normalize": False}
    cut = hf.Siglip2ImageProcessor(patch_size=8, max_num_patches=16, **plain)
    inputs = {**cut(list(pixels), return_tensors="pt"), "pixel_attention_mask": None}
    return model.get_image_features(**inputs).pooler_output


@pytest.mark.parametrize(("mode", "depth"), [("read-only", 3), ("pooled", 2)])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("name", VITS)
def test_cached_prompts_of_every_layer_learn(folders, name, mixed, mode, depth, pictures, tmp_path):
    backbone, samples = load(folders(name), Device("cpu", mixed)), samples_of(pictures, every=30)
    backbone.verify()
    prompts = (0.02 * seeded(2, depth, 2, backbone.image.width)).requires_grad_()
    first, again = (
        ImageEncoder(backbone, FrozenCache(tmp_path, 10**8)).prompted(samples, prompts, mode)
        for _ in range(2)
    )
    assert torch.equal(first, again)
    (gradient,) = torch.autograd.grad(again, prompts, seeded(*again.shape))
    assert gradient.abs().amax((2, 3)).min() > 0
    assert (first[0, 0] - first[0, 1]).abs().max() > 0


@pytest.mark.parametrize("name", EXTRACTORS)
def test_any_other_model_gives_its_library_s_features(folders, name):
    backbone, pixels = load(folders(name)), seeded(3, 3, 32, 32)
    backbone.verify()
    assert not backbone.takes_prompts
    close(backbone.extractor.features(pixels), library(name, folders(name))[1](pixels))


@pytest.mark.parametrize("name", ["vit", "deit", "dinov2", "clip", "resnet", "timm-vit"])
def test_images_are_prepared_as_the_model_s_own_files_say(folders, name):
    image = Image.fromarray((seeded(50, 70, 3) * 50 + 128).clamp(0, 255).byte().numpy())
    if name == "timm-vit":
        data = timm.data.resolve_data_config(model=library(name, folders(name))[0])
        expected = timm.data.create_transform(**data)(image)
    else:
        processor = hf.AutoImageProcessor.from_pretrained(folders(name))
        expected = processor(image, return_tensors="pt").pixel_values[0]
    assert torch.equal(load(folders(name)).preprocess(image), expected)
    # At another size it is the same view, with no border and no other crop.
    smooth = Image.radial_gradient("L").resize((300, 200)).convert("RGB")
    small, large = (load(folders(name), image_size=n).preprocess(smooth) for n in (32, 64))
    assert (torch.nn.functional.avg_pool2d(large, 2) - small).abs().mean() < 0.1


@pytest.mark.parametrize("name", WITH_TEXT)
def test_text_prompts_equal_tokens_put_into_the_library_by_hand(folders, name):
    backbone, model = load(folders(name)), library(name, folders(name))[0]
    tokenizer, names = hf.AutoTokenizer.from_pretrained(folders(name)), ["Red", "large blue"]
    texts = [f"a photo of a {each.lower()}." for each in names]
    ids = torch.tensor(tokenizer(texts, padding="max_length", max_length=48).input_ids)
    sentences = backbone.text.class_sentences(names, WordingSettings(), 2)
    plain = model.get_text_features(ids).pooler_output
    close(backbone.text.encode(sentences)[0], plain)
    own_words = backbone.lead_prompts(WordingSettings(), 2)[None, None, None]
    close(backbone.text_features(sentences, own_words)[0], l2_normalize(plain))

    prompts, start = seeded(2, 2, 32).requires_grad_(), int(name == "clip")

    def placed(hidden, tokens):
        return torch.cat([hidden[:, :start], tokens.expand(2, -1, -1), hidden[:, start + 2 :]], 1)

    embedding = model.text_model.embeddings.token_embedding
    embedding.register_forward_hook(lambda _, __, hidden: placed(hidden, prompts[0]))
    second = blocks_of(model, "text")[1]
    second.register_forward_pre_hook(lambda _, given: (placed(given[0], prompts[1]), *given[1:]))
    ours = backbone.text.encode(sentences, prompts[None, None])[0]
    expected, direction = model.get_text_features(ids).pooler_output, seeded(*ours.shape)
    close(ours, expected)
    close(*(torch.autograd.grad(each, prompts, direction)[0] for each in (ours, expected)))


def test_a_fresh_prompt_is_as_large_as_the_model_s_tokens_unless_it_was_tuned_on(folders, tiny):
    backbone = load(folders("siglip"))
    words = backbone.lead_prompts(WordingSettings(), 4)
    assert float(words.std()) == pytest.approx(0.02, rel=0.3)
    tokens = backbone.image.parts.embed(torch.zeros(1, 3, 32, 32))
    assert 0.02 * backbone.visual_unit == pytest.approx(float(tokens.std()), rel=0.1)
    assert tiny.visual_unit == tiny.text_unit == 1


@pytest.mark.parametrize("name", ["dinov2-registers", "siglip", "resnet"])
def test_summaries_end_in_the_model_s_features_at_either_precision(folders, name, pictures):
    samples, found = samples_of(pictures, every=30), []
    for mixed in (False, True):
        backbone = load(folders(name))
        backbone.device = Device("cpu", mixed)  # One so small would choose fp32.
        found.append(ImageEncoder(backbone).pool_layers(samples, LayerPooling(3)))
        features = ImageEncoder(backbone).features(samples)
        assert torch.equal(found[-1][:, -backbone.feature_width :], features)
    torch.testing.assert_close(*found, atol=0.05, rtol=0)
