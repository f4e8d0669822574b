"""Has the checkout named by MUSUBI_TUNER train tiny random models on random cached latents."""

import importlib
import os
import sys

if "MUSUBI_TUNER" not in os.environ:
    raise ImportError("MUSUBI_TUNER is not set")
sys.path.insert(0, os.path.join(os.environ["MUSUBI_TUNER"], "src"))

import torch  # noqa: E402
from musubi_tuner.training import trainer_base  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

_TEXT = (5, 32)
# Each family's code in file names, the shape of its latents, and its text encoders' outputs.
_CACHES = {
    "zimage": ("zi", (16, 8, 8), {"varlen_llm_embed_float32": _TEXT}),
    "qwen": ("qi", (16, 1, 8, 8), {"varlen_vl_embed_float32": _TEXT}),
    "hidream": ("ho1", (2, 2, 32), {"varlen_input_embeds_float32": _TEXT}),
    "hv": ("hv", (16, 1, 8, 8), {"llm_float32": _TEXT, "clipL_float32": (32,), "llm_mask": (5,)}),
}


def dataset(script, root):
    """Four items, so that an epoch has four steps. Returns the path of their config."""
    code, shape, texts = _CACHES[script.split("_")[0]]
    torch.manual_seed(0)
    for at in range(4):
        latents = {"latents_1x8x8_float32": torch.randn(shape)}
        save_file(latents, root / f"{at}_0064x0064_{code}.safetensors")
        text = {
            key: torch.ones(size, dtype=torch.long) if "mask" in key else torch.randn(size)
            for key, size in texts.items()
        }
        save_file(text, root / f"{at}_{code}_te.safetensors")
    path = root / "dataset.toml"
    path.write_text(f"[[datasets]]\nresolution = [64, 64]\nimage_directory = '{root}'")
    return path


def _module(name):
    return importlib.import_module(f"musubi_tuner.{name}")


def _zimage():
    sizes = {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    cls = _module("zimage.zimage_model").ZImageTransformer2DModel
    return cls(cap_feat_dim=32, axes_dims=[4, 6, 6], **sizes)


def _qwen():
    cls = _module("qwen_image.qwen_image_model").QwenImageTransformer2DModel
    return cls(2, 64, 16, 2, 16, 2, 32, axes_dims_rope=(4, 6, 6))


def _hv():
    sizes = {"hidden_size": 32, "heads_num": 2, "rope_dim_list": [4, 6, 6]}
    depths = {"mm_double_blocks_depth": 1, "mm_single_blocks_depth": 1}
    models = _module("hunyuan_model.models")
    models.get_cu_seqlens = lambda *_: torch.zeros(3)  # made on a GPU, for flash attention
    cls = models.HYVideoDiffusionTransformer
    return cls(32, 32, in_channels=16, guidance_embed=True, attn_mode="torch", **sizes, **depths)


def _hidream():
    """Not its architecture, which needs a newer Transformers than sd-scripts has."""
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.Linear(32, 32))
    model.switch_block_swap_for_inference = model.switch_block_swap_for_training = list
    return model


def _call_hidream(_self, _args, _accelerator, model, latents, _batch, _noise, noisy, *_):
    return trainer_base.DiTOutput(
        pred=model(noisy), target=latents, extra={"pixel_grid_hw": (2, 2)}
    )


def _sample(_self, _accelerator, _args, _model, _dtype, _vae, folder, *_):
    open(os.path.join(folder, "sample"), "w").close()


def install(script, watch_sampler):
    """The scripts at the checkout's root import their trainers, so these can be edited first."""
    family = script.split("_")[0]

    def load(*_, **__):
        torch.manual_seed(0)
        model = {"zimage": _zimage, "qwen": _qwen, "hv": _hv, "hidream": _hidream}[family]()
        for param in model.parameters():
            param.data.normal_(std=0.1)
        return model

    module = _module(script.removesuffix(".py"))
    for cls in [*vars(module).values()]:
        if isinstance(cls, type) and issubclass(cls, trainer_base.NetworkTrainer):
            cls.load_transformer = load
            cls.process_sample_prompts = lambda *_: [{}]
            cls.load_vae = lambda *_, **__: torch.nn.Identity()
            if family == "hidream":
                cls.call_dit = _call_hidream
    trainer_base.NetworkTrainer.sample_image_inference = _sample
    watch_sampler(trainer_base.NetworkTrainer, "sample_image_inference")
