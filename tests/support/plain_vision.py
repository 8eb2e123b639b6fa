"""A reference implementation for images: only a model's own processor, forward pass and loss."""

import base64
import io
from pathlib import Path

import torch
import transformers
from peft import PeftConfig, PeftModel
from PIL import Image


def processor_class(config):
    """Returns the model's processor class without its video processor, which needs torchvision."""
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    halves = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: halves)})


def load(folder):
    """Loads a folder's model, adapter or not, and returns it with its config."""
    adapted = Path(folder, "adapter_config.json").exists()
    base = PeftConfig.from_pretrained(folder).base_model_name_or_path if adapted else folder
    model = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    return (PeftModel.from_pretrained(model, folder) if adapted else model).eval(), model.config


def processor_of(folder, config):
    return processor_class(config).from_pretrained(folder)


def pictures(row):
    named = [row["image"]] if isinstance(row["image"], str) else row["image"]
    files = [
        io.BytesIO(base64.b64decode(name.partition(",")[2])) if name[:5] == "data:" else name
        for name in named
    ]
    return [Image.open(file).convert("RGB") for file in files]


def inputs(processor, row, answer="completion"):
    """Returns a row's model inputs with labels, or with no `answer` only the prompt's."""
    images = pictures(row)
    chat = [{"role": "user", "content": [{"type": "image"} for _ in images]}]
    chat[0]["content"].append({"type": "text", "text": row["prompt"]})

    def made(chat, **options):
        text = processor.apply_chat_template(chat, **options)
        text = text if options else text.removesuffix("\n")
        image_options = {"images": [images]} if images else {}
        return dict(processor(text=[text], add_special_tokens=False, return_tensors="pt", **image_options))

    prompt = made(chat, add_generation_prompt=True)
    if not answer:
        return prompt
    whole = made([*chat, {"role": "assistant", "content": [{"type": "text", "text": row[answer]}]}])
    whole["labels"] = whole["input_ids"].clone()
    whole["labels"][:, : prompt["input_ids"].shape[1]] = -100
    return whole


def mean_nll(model, processor, rows):
    given = [inputs(processor, row) for row in rows]
    counts = [(batch["labels"] != -100).sum() for batch in given]
    return sum(model(**batch).loss * count for batch, count in zip(given, counts, strict=True)) / sum(counts)


@torch.no_grad()
def saved_loss(folder, rows, processor_folder=None):
    model, config = load(str(folder))
    return mean_nll(model, processor_of(processor_folder or folder, config), rows).item()


class WithImages:
    """A model that takes ids alone, and finds the images of the row whose prompt they begin with."""

    def __init__(self, model, processor, rows):
        self._model, self._prompts = model, [inputs(processor, row, None) for row in rows]

    def __call__(self, input_ids):
        own = next(prompt for prompt in self._prompts if _begins(input_ids, prompt["input_ids"]))
        added = (0, input_ids.shape[1] - own["input_ids"].shape[1])
        given = {
            name: torch.nn.functional.pad(value, added) if name.endswith("type_ids") else value
            for name, value in own.items()
            if name != "attention_mask"
        }
        output = self._model(**given | {"input_ids": input_ids})
        if not torch.is_grad_enabled() and "pixel_values" in own:  # an answer can hold no image
            output.logits[..., self._model.config.image_token_id] = -torch.inf
        return output


def _begins(ids, start):
    return torch.equal(ids[:, : start.shape[1]], start)


def with_halves(processor, row):
    """Adds the ids of the prompt and of each completion, for `formulas`."""
    given = {name: inputs(processor, row, name) for name in ("completion", "rejected")}
    split = {name: (batch["input_ids"], batch["labels"] == -100) for name, batch in given.items()}
    return row | {
        "halves": {name: (ids[by].tolist(), ids[~by].tolist()) for name, (ids, by) in split.items()}
    }
