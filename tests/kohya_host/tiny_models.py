"""Has the checkout named by SD_SCRIPTS load tiny random models in place of real ones."""

import json
import os
import sys
import tempfile
from pathlib import Path

if "SD_SCRIPTS" not in os.environ:
    raise ImportError("SD_SCRIPTS is not set")
sys.path.insert(0, os.environ["SD_SCRIPTS"])

import diffusers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from accelerate import Accelerator  # noqa: E402
from library import (  # noqa: E402
    flux_models,
    flux_utils,
    original_unet,
    sdxl_original_unet,
    sdxl_train_util,
    strategy_base,
    train_util,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode  # noqa: E402

_LETTERS = list(bytes_to_unicode().values())
_VOCABULARY = [*_LETTERS, *(f"{x}</w>" for x in _LETTERS), "<|startoftext|>", "<|endoftext|>"]
FLUX_SIZES = flux_models.FluxParams(64, 32, 32, 32, 2.0, 2, 1, 1, [4, 6, 6], 10000, True, True)


def tokenizer(*_, **__):
    with tempfile.TemporaryDirectory() as folder:
        words, merges = Path(folder, "words"), Path(folder, "merges")
        words.write_text(json.dumps({word: at for at, word in enumerate(_VOCABULARY)}))
        merges.write_text("#version: 0.2\n")
        return transformers.CLIPTokenizer(str(words), str(merges), model_max_length=77)


def clip(cls, width, layers):
    config = transformers.CLIPTextConfig(
        vocab_size=len(_VOCABULARY),
        hidden_size=width,
        intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        projection_dim=1280,
        bos_token_id=len(_VOCABULARY) - 2,
        eos_token_id=len(_VOCABULARY) - 1,
    )
    return cls(config)


def _vae():
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[32] * 4,
    )


def _sd15(*_, **__):
    torch.manual_seed(0)
    original_unet.BLOCK_OUT_CHANNELS = (32, 32, 64, 64)
    original_unet.TIMESTEP_INPUT_DIM, original_unet.TIME_EMBED_DIM = 32, 128
    unet = original_unet.UNet2DConditionModel(8, 2, 32, False, False)
    return clip(transformers.CLIPTextModel, 32, 2), _vae(), unet, False


def _sdxl(*_, **__):
    torch.manual_seed(0)
    module, transformer = sdxl_original_unet, sdxl_original_unet.Transformer2DModel.__init__
    module.MODEL_CHANNELS, module.TIME_EMBED_DIM = 32, 128

    def shallow(self, **options):
        transformer(self, **{**options, "num_transformer_layers": 1, "cross_attention_dim": 64})

    module.Transformer2DModel.__init__ = shallow
    # Kohya reads the first encoder's twelfth layer.
    encoders = (
        clip(transformers.CLIPTextModel, 32, 12),
        clip(transformers.CLIPTextModelWithProjection, 32, 2),
    )
    return False, *encoders, _vae(), module.SdxlUNet2DConditionModel(), torch.tensor(1.0), (0, 0)


def _flux(*_, **__):
    torch.manual_seed(0)
    return False, flux_models.Flux(FLUX_SIZES)


def t5(*_, width=32, **__):
    sizes = {"d_model": width, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(_VOCABULARY), **sizes))


def flux_autoencoder(*_, **__):
    sizes = flux_models.AutoEncoderParams(64, 3, 32, 3, [1, 1, 1, 1], 1, 16, 0.36, 0.11)
    return flux_models.AutoEncoder(sizes)


def _ddp_unless_frozen(original):
    """accelerate leaves a frozen model unwrapped on GPUs, but not on CPUs."""

    def prepare_model(accelerator, model, *args, **kwargs):
        if accelerator.num_processes > 1 and not any(p.requires_grad for p in model.parameters()):
            return model
        return original(accelerator, model, *args, **kwargs)

    return prepare_model


def home_of(name):
    """The module that defines a function of train_util's. In 0.11 that only re-exports them."""
    return sys.modules[getattr(train_util, name).__module__]


def install():
    sys.path.insert(0, os.environ["SD_SCRIPTS"])  # a forked process has its parent's path
    Accelerator.prepare_model = _ddp_unless_frozen(Accelerator.prepare_model)
    strategy_base.TokenizeStrategy._load_tokenizer = tokenizer
    home_of("_load_target_model")._load_target_model = _sd15
    sdxl_train_util._load_target_model = _sdxl
    flux_utils.analyze_checkpoint_state = lambda _: (False, False, (1, 1), [])
    flux_utils.load_flow_model = _flux
    flux_utils.load_clip_l = lambda *_, **__: clip(transformers.CLIPTextModel, 32, 2)
    flux_utils.load_t5xxl = t5
    flux_utils.load_ae = flux_autoencoder
