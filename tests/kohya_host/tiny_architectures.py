"""Tiny random models for the rest of sd-scripts' trainers. `tiny_models` has SD, SDXL and FLUX."""

import functools
import importlib
import types

import torch
import transformers

import tiny_models
from tiny_models import clip, flux_autoencoder, t5, tokenizer

_WORDS = 514


def _library(name):
    return importlib.import_module(f"library.{name}")


def _with_numbers(function, numbers):
    """Change the widths and depths that a function has written in its body."""

    def changed(x):
        if isinstance(x, tuple):
            return tuple(map(changed, x))
        return numbers.get(x, x) if type(x) is int else x

    function.__code__ = function.__code__.replace(co_consts=changed(function.__code__.co_consts))


def _loader(make):
    """A pretrained model has no layer of zeros, which would stop the gradients."""

    def load(*_, **__):
        torch.manual_seed(0)
        model = make()
        for param in model.parameters():
            if not param.any():
                param.data.normal_(std=0.05)
        return model

    return load


def _language_model(config, model):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    return model(config(_WORDS, 32, 32, num_hidden_layers=3, use_cache=False, **sizes))


def _sd3(watch_sampler):
    models, utils = _library("sd3_models"), _library("sd3_utils")
    # The trainer pads the CLIPs' output to T5's real width.
    sizes = models.SD3Params(2, 2, 64, 8, 2560, "rms", [], 4096, 128, "3-medium")
    projecting = transformers.CLIPTextModelWithProjection
    for name in ("utils", "safetensors_utils"):
        _library(name).load_safetensors = lambda *_, **__: {}

    def transformer():
        model = models.create_sd3_mmdit(sizes)
        model.pos_embed.normal_()  # these are left empty, for a file to fill
        for norm in (x for x in model.modules() if isinstance(x, models.RMSNorm)):
            norm.weight.data.fill_(1)
        return model

    utils.load_mmdit = _loader(transformer)
    utils.load_clip_l = utils.load_clip_g = _loader(lambda: clip(projecting, 32, 2))
    utils.load_t5xxl = _loader(lambda: t5(width=4096))
    for half in ("VAEEncoder", "VAEDecoder"):
        setattr(models, half, functools.partial(getattr(models, half), ch=32, ch_mult=(1,) * 4))
    utils.load_vae = _loader(models.SDVAE)
    watch_sampler(_library("sd3_train_utils"), "sample_image_inference")


def _flux(watch_sampler):
    models, utils = _library("flux_models"), _library("flux_utils")
    utils.load_controlnet = _loader(lambda: models.ControlNetFlux(tiny_models.FLUX_SIZES, 1))
    watch_sampler(_library("flux_train_utils"), "sample_image_inference")


def _lumina(watch_sampler):
    utils = _library("lumina_util")
    sizes = {"cap_feat_dim": 32, "multiple_of": 32, "axes_dims": [4, 6, 6], "qk_norm": True}
    utils.load_lumina_model = _loader(
        lambda: _library("lumina_models").NextDiT(
            2, 16, 32, 1, 1, 2, axes_lens=[300, 64, 64], **sizes
        )
    )
    utils.load_gemma2 = _loader(
        lambda: _language_model(transformers.Gemma2Config, transformers.Gemma2Model)
    )
    utils.load_ae = flux_autoencoder
    _library("strategy_lumina").AutoTokenizer = types.SimpleNamespace(from_pretrained=tokenizer)
    watch_sampler(_library("lumina_train_util"), "sample_image_inference")


def _anima(watch_sampler):
    models, utils, training = map(_library, ("anima_models", "anima_utils", "anima_train_utils"))
    _with_numbers(models.Anima.__init__, {1024: 32, 6: 1})
    _with_numbers(models.LLMAdapter.__init__, {32128: _WORDS})
    sizes = {"model_channels": 48, "num_blocks": 1, "num_heads": 2, "crossattn_emb_channels": 32}
    parts = {"use_adaln_lora": True, "adaln_lora_dim": 8, "use_llm_adapter": True}
    utils.load_anima_model = _loader(
        lambda: models.Anima(64, 64, 8, 16, 16, 2, 1, pos_emb_cls="rope3d", **sizes, **parts)
    )
    qwen = _loader(lambda: _language_model(transformers.Qwen3Config, transformers.Qwen3Model))
    utils.load_qwen3_text_encoder = lambda *_, **__: (qwen(), tokenizer())
    utils.load_qwen3_tokenizer = utils.load_t5_tokenizer = tokenizer
    autoencoder = _library("qwen_image_autoencoder_kl")
    autoencoder.load_vae = _loader(lambda: autoencoder.AutoencoderKLQwenImage(base_dim=8))
    watch_sampler(training, "_sample_image_inference")


def _hunyuan(watch_sampler):
    models, text, vae = (_library(f"hunyuan_image_{x}") for x in ("models", "text_encoder", "vae"))
    transformer = models.HYImageDiffusionTransformer
    _with_numbers(transformer.__init__, {3584: 128, 2048: 32, 28: 1, 20: 1, 40: 1})
    _with_numbers(vae.HunyuanVAE2D.__init__, {128: 64, 256: 64, 512: 64, 1024: 128})
    models.load_hunyuan_image_model = _loader(transformer)
    forward = transformer.forward

    def widened(model, *inputs):  # the sampler passes bfloat16, and counts on a GPU's autocast
        return forward(model, *(x.float() if x.dtype == torch.bfloat16 else x for x in inputs))

    transformer.forward = widened
    vae.load_vae = _loader(vae.HunyuanVAE2D)
    config = transformers.Qwen2Config(_WORDS, 128, 32, 3, 2, 2)
    qwen = _loader(lambda: transformers.Qwen2Model(config))
    text.load_qwen2_5_vl = lambda *_, **__: (None, qwen())
    text.load_byt5 = lambda *_, **__: (None, t5().encoder)
    # The sampler is in the script itself, and is all that calls this.
    watch_sampler(_library("hunyuan_image_utils"), "get_timesteps_sigmas")


def _control_nets():
    import diffusers

    from_unet = diffusers.ControlNetModel.from_unet

    def narrow(unet):  # the script describes the real U-Net
        vars(unet.config).update(block_out_channels=[32, 32, 64, 64], cross_attention_dim=32)
        unet.config.num_attention_heads = unet.config.attention_head_dim = 2
        return from_unet(unet)

    diffusers.ControlNetModel.from_unet = narrow
    sdxl = _library("sdxl_original_control_net")
    for cls in (sdxl.SdxlControlNet, sdxl.ControlNetConditioningEmbedding):
        _with_numbers(cls.__init__, {320: 32, 640: 64, 1280: 128})


_FAMILIES = {"sd3": _sd3, "flux": _flux, "lumina": _lumina, "anima": _anima, "hunyuan": _hunyuan}


def install(script, watch_sampler):
    tiny_models.install()
    watch_sampler(tiny_models.home_of("sample_image_inference"), "sample_image_inference")
    if family := _FAMILIES.get(script.split("_")[0]):
        family(watch_sampler)
    elif "control_net" in script:
        _control_nets()
