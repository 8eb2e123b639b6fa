"""Random vision-language models and encoders of a few thousand parameters, and rows with images."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import tasks, tiny
from tests.support.plain_vision import processor_class

# Like most such templates, it shows nothing of a content that is plain text.
_TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% for p in m.content %}{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}{% endfor %}",
)
_TOWER = {"hidden_size": 16, "intermediate_size": 19, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.1}
_TEXT = tiny.CONFIGS["llama"][1] | {"vocab_size": 336, "max_position_embeddings": 512}
_SQUARE = {"size": {"height": 16, "width": 16}}


def _tokenizer(image, tokens, **named):
    tokenizer = tiny.tokenizer(_TEMPLATE.replace("IMAGE", image), extra_special_tokens=named)
    tokenizer.add_tokens(tokens, special_tokens=True)
    return tokenizer, tokenizer.convert_tokens_to_ids


def _smolvlm():
    """SmolVLM-256M's architecture. It cuts an image into tiles."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer, ids = _tokenizer("<image>", ["<image>", "<fake_token_around_image>", "<global-img>", *tiles])
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    config = transformers.Idefics3Config(
        text_config=_TEXT, vision_config=_TOWER, image_token_id=ids("<image>"), pad_token_id=1
    )
    return config, tokenizer, transformers.Idefics3ImageProcessorPil(**sizes), {"image_seq_len": 4}


def _qwen():
    """An image keeps its shape, and its tokens have positions in a grid."""
    tokens = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer, ids = _tokenizer("".join(tokens[:3]), tokens)
    names = ["vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 19, "num_heads": 2, "out_hidden_size": 32}
    tower |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1], "initializer_range": 0.1}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_TEXT | {"rope_parameters": rope},
        vision_config=tower,
        **dict(zip(names, ids(tokens), strict=True)),
    )
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
    return config, tokenizer, images, {"video_processor": None}


def _gemma():
    """An image's tokens all see each other."""
    named = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer, ids = _tokenizer("<boi>", [], **named)
    config = transformers.Gemma3Config(
        text_config=tiny.CONFIGS["gemma2"][1] | {"vocab_size": 336} | dict.fromkeys(_CAPS),
        vision_config=_TOWER,
        mm_tokens_per_image=4,
        **{f"{name}_index": ids(token) for name, token in named.items()},
    )
    return config, tokenizer, transformers.Gemma3ImageProcessorPil(**_SQUARE), {"image_seq_length": 4}


_CAPS = ["final_logit_softcapping", "attn_logit_softcapping"]
_FAMILIES = {"smolvlm": _smolvlm, "qwen": _qwen, "gemma": _gemma}


def save_model(family, folder):
    """Saves a model with its processor or, for "siglip" and "clip", an encoder with its text half."""
    torch.manual_seed(0)
    if family in ("siglip", "clip"):
        text = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        text |= {"intermediate_size": 8, "bos_token_id": 0, "eos_token_id": 1}
        config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=_TOWER)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
        cropped = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        (cropped if family == "clip" else transformers.SiglipImageProcessorPil(**_SQUARE)).save_pretrained(
            folder
        )
        return str(folder)
    config, tokenizer, images, options = _FAMILIES[family]()
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if family == "gemma":  # which starts as zeros, and would hide the image
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    model.save_pretrained(folder)
    processor = processor_class(config)(images, tokenizer, chat_template=tokenizer.chat_template, **options)
    processor.save_pretrained(folder)
    if "video_processor" in options:  # where there is torchvision, that half is made from this file
        images.save_pretrained(folder)
    return str(folder)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def uri(image):
    return f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"


def noise(seed):
    """A random image in one of three shapes."""
    shape = [(24, 24), (16, 40), (32, 16)][seed % 3]
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8))


def _with_images(rows, counts, start):
    return [
        row | {"image": [uri(noise(start + 2 * index + k)) for k in range(count)]}
        for index, (row, count) in enumerate(zip(rows, counts, strict=True))
    ]


# In steps of four, the second has one image, which one of two workers must do without.
TRAIN_ROWS = _with_images(tasks.TRAIN_ROWS, [1, 2, 0, 1, 0, 1, 0], 0)
EVAL_ROWS = _with_images(tasks.EVAL_ROWS[:4], [1, 1, 2, 0], 100)
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "sun": (240, 220, 30)}


def coloured(count, seed=0):
    """Rows with the same prompt, whose completion can be told only from the image."""
    random, names = np.random.default_rng(seed), list(COLOURS) * count
    pixels = [(COLOURS[name] + random.normal(0, 20, (16, 16, 3))).clip(0, 255) for name in names[:count]]
    return [
        {"image": uri(Image.fromarray(array.astype(np.uint8))), "prompt": "one", "completion": name}
        for array, name in zip(pixels, names, strict=False)
    ]
