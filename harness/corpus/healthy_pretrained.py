"""Healthy jobs that fine-tune real pretrained models, which the Hugging Face Hub must supply."""

import itertools
import tempfile

import torch
import torch.nn.functional as F

from harness.corpus.case import healthy
from harness.corpus.loops import adamw, fit, own_loss
from harness.corpus.samples import IGNORE, loader, seeded

_THINGS = ("film", "meal", "hotel room", "long train ride", "book about whales", "concert")
_WORDS = (("dull", "awful", "a waste of an evening"), ("lovely", "superb", "well worth the money"))
REVIEWS = [
    (f"{who} the {thing} was {word}.", label)
    for who, thing, label in itertools.product(("I thought", "They all said"), _THINGS, (0, 1))
    for word in _WORDS[label]
]


def load(kind, name, **options):
    import transformers

    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(name, **options)
    return model.train(), transformers.AutoTokenizer.from_pretrained(name)


def batches(collate_fn, steps=10):
    return itertools.islice(loader(REVIEWS, 4, collate_fn=collate_fn), steps)


def encode(tokenizer, texts):
    return dict(tokenizer(list(texts), padding=True, return_tensors="pt"))


def causal_collator(tokenizer):
    tokenizer.pad_token = tokenizer.eos_token

    def collate(rows):
        batch = encode(tokenizer, (text + tokenizer.eos_token for text, _ in rows))
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE)
        return batch | {"labels": labels}

    return collate


@healthy()
def pretrained_gpt2_in_trainer():
    from transformers import Trainer, TrainingArguments

    model, tokenizer = load("ForCausalLM", "distilbert/distilgpt2")
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        arguments = TrainingArguments(folder, max_steps=8, use_cpu=True, **options, **quiet)
        Trainer(model, arguments, causal_collator(tokenizer), REVIEWS).train()


@healthy()
def pretrained_gpt2_with_peft():
    from peft import LoraConfig, get_peft_model

    model, tokenizer = load("ForCausalLM", "distilbert/distilgpt2")
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    fit(model, batches(causal_collator(tokenizer)), own_loss, adamw(model, 5e-4))


@healthy()
def pretrained_bert_classifier():
    model, tokenizer = load("ForSequenceClassification", "sentence-transformers/all-MiniLM-L6-v2")

    def collate(rows):
        texts, labels = zip(*rows, strict=True)
        return encode(tokenizer, texts) | {"labels": torch.tensor(labels)}

    fit(model, batches(collate, 16), own_loss, adamw(model, 5e-5), clip=1.0)


@healthy()
def pretrained_t5():
    model, tokenizer = load("ForSeq2SeqLM", "google-t5/t5-small")

    def collate(rows):
        answers = encode(tokenizer, (("it is negative", "positive")[label] for _, label in rows))
        labels = answers["input_ids"].masked_fill(answers["attention_mask"] == 0, IGNORE)
        return encode(tokenizer, (f"review: {text}" for text, _ in rows)) | {"labels": labels}

    fit(model, batches(collate, 8), own_loss, adamw(model, 1e-4))


@healthy()
def pretrained_resnet():
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=2, ignore_mismatched_sizes=True
    ).train()
    images = F.interpolate(torch.randn(64, 3, 4, 4, generator=seeded(0)), 64, mode="bilinear")
    data = [{"pixel_values": x, "labels": int(x[0].mean() > 0)} for x in images]
    fit(model, loader(data, 8), own_loss, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9))
