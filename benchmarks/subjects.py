"""The real models that accuracy is measured on, each with inputs of its own kind."""

import argparse
import io
import subprocess
import wave
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from . import common

Batches = list[dict[str, Any]]

_WHISPER_RATE = 16_000


class Subject(NamedTuple):
    model: Any
    calibration: Batches
    evaluation: Batches  # other text of the same kind


def decoder(options: argparse.Namespace, name: str, rows: tuple[int, int]) -> Subject:
    """The first rows of 256 tokens of each text."""
    texts = (common.token_rows(*each, options.toy, name) for each in zip(common.texts(options), rows, strict=True))
    calibration, evaluation = ([{"input_ids": batch} for batch in ids.split(4)] for ids in texts)
    return Subject(common.language_model(options.toy, name), calibration, evaluation)


def translator(options: argparse.Namespace, name: str) -> Subject:
    """96 sentences of each text, with the float model's own German as the decoder's input."""
    from transformers import AutoModelForSeq2SeqLM

    model, batches = AutoModelForSeq2SeqLM.from_pretrained(name).eval(), []
    for text in common.texts(options):
        batches.append(padded(name, [f"translate English to German: {each}." for each in sentences(text, 96)]))
        for batch in batches[-1]:
            ids = batch["decoder_input_ids"] = model.generate(**batch, max_new_tokens=32)
            batch["decoder_attention_mask"] = (ids != model.config.pad_token_id).index_fill(1, torch.tensor(0), True)
    return Subject(model, *batches)


def transcriber(options: argparse.Namespace, name: str) -> Subject:
    """8 clips of 60 words of each text, spoken by the program espeak-ng, with those words as the decoder's input."""
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    processor = AutoProcessor.from_pretrained(name, language="en", task="transcribe")

    def clip(words: list[str]) -> dict[str, Any]:
        text = " ".join(words)
        inputs = processor(audio=_speak(text).numpy(), text=text, sampling_rate=_WHISPER_RATE, return_tensors="pt")
        return {"input_features": inputs["input_features"], "decoder_input_ids": inputs["labels"]}

    texts = ([word for word in text.split() if word.isalpha()] for text in common.texts(options))
    batches = ([clip(words[start : start + 60]) for start in range(0, 8 * 600, 600)] for words in texts)
    return Subject(AutoModelForSpeechSeq2Seq.from_pretrained(name).eval(), *batches)


def sentence_encoder(options: argparse.Namespace, name: str) -> Subject:
    """128 sentences of each text."""
    from transformers import AutoModel

    batches = (padded(name, sentences(text, 128)) for text in common.texts(options))
    return Subject(AutoModel.from_pretrained(name).eval(), *batches)


SUBJECTS: dict[str, Callable[[argparse.Namespace], Subject]] = {
    "SmolLM2-135M": lambda options: decoder(options, common.MODEL, (32, 8)),
    "gpt2": lambda options: decoder(options, "openai-community/gpt2", (16, 8)),
    "t5-small": lambda options: translator(options, "google-t5/t5-small"),
    "whisper-tiny": lambda options: transcriber(options, "openai/whisper-tiny"),
    "all-MiniLM-L6-v2": lambda options: sentence_encoder(options, "sentence-transformers/all-MiniLM-L6-v2"),
}


def sentences(text: str, count: int) -> list[str]:
    return [sentence for sentence in text.split(". ") if len(sentence) > 30][:count]


def padded(name: str, texts: list[str], size: int = 16) -> Batches:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    options = {"padding": True, "truncation": True, "max_length": 48, "return_tensors": "pt"}
    return [dict(tokenizer(texts[start : start + size], **options)) for start in range(0, len(texts), size)]


def _speak(text: str) -> torch.Tensor:
    sound = subprocess.run(["espeak-ng", "--stdout"], input=text.encode(), capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(sound)) as file:
        samples = torch.frombuffer(bytearray(file.readframes(len(sound))), dtype=torch.int16) / 2**15
        return F.interpolate(samples[None, None], scale_factor=_WHISPER_RATE / file.getframerate(), mode="linear")[0, 0]
