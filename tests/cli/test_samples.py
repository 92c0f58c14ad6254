import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qtensor.cli.documents import Chat
from qtensor.cli.drawing import draw_evenly
from qtensor.cli.samples import make_samples, sequences_needed
from qtensor.cli.text_files import read_documents

TOPICS = [10, 20, 30, 40]


def chat(text):
    return {"messages": [{"role": "user", "content": text}]}


SORTED_FILES = {
    "short texts.jsonl": lambda topic: (json.dumps({"text": f"w{topic} " * 9}) + "\n") * 3000,
    "long texts.jsonl": lambda topic: json.dumps({"text": f"w{topic} " * 50_000}) + "\n",
    "short chats.jsonl": lambda topic: (json.dumps(chat(f"w{topic} " * 9)) + "\n") * 1000,
    "long chats.jsonl": lambda topic: json.dumps(chat(f"w{topic} " * 50_000)) + "\n",
    "ids.jsonl": lambda topic: json.dumps([topic] * 50_000) + "\n",
    "joined.csv": lambda topic: "id,text\n" + f"1,w{topic} w{topic}\n" * 3000,
    "one line.txt": lambda topic: f"w{topic} " * 100_000,
}


@pytest.mark.parametrize("name", SORTED_FILES)
def test_both_sets_have_each_topic_of_a_sorted_file_in_its_share(name, tokenizer, tmp_path):
    (path := tmp_path / name).write_text("".join(map(SORTED_FILES[name], TOPICS)))
    documents = draw_evenly(read_documents(path), sequences_needed(32), 16)
    calibration, held_out = make_samples(documents, tokenizer, 32, 16, path)
    for sequences, count in ((calibration, 32), (held_out, 8), (calibration[-8:], 8)):
        tokens = torch.cat(sequences)
        assert tokens.shape == (count, 16) and set(tokens.unique().tolist()) - {1, 2} == set(TOPICS)
        shares = torch.stack([(tokens == topic).sum() for topic in TOPICS]) / (tokens > 2).sum()
        assert shares.tolist() == pytest.approx([0.25] * 4, abs=0.04)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 30_000))
def test_draw_is_seeded_bounded_and_leaves_no_wide_gap(count):
    drawn = draw_evenly(([number] for number in range(count)), 5, 8)
    assert drawn == draw_evenly(([number] for number in range(count)), 5, 8)
    assert min(count, 40) <= len(drawn) <= 200
    gaps = torch.tensor([-1, *(number for [number] in drawn), count]).diff()
    assert gaps.min() > 0 and gaps.max() <= 2.1 * count / len(drawn)


def test_draw_does_not_fall_in_step_with_alternating_records():
    drawn = draw_evenly(([number % 2] for number in range(20_000)), 20, 8)
    assert sum(number for [number] in drawn) / len(drawn) == pytest.approx(0.5, abs=0.1)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(16, 3000), st.integers(1, 20), st.integers(2, 100), st.integers(1, 300))
def test_no_token_is_both_calibrated_on_and_held_out(total, count, length, record):
    documents = [part.tolist() for part in torch.arange(total).split(record)]
    calibration, held_out = make_samples(documents, None, count, length, "ids")
    tokens = torch.cat(calibration + held_out)
    assert 1 <= len(calibration) <= count and held_out and len(tokens.unique()) == tokens.numel()


def test_little_text_gives_shorter_sequences_with_some_held_out(tokenizer):
    samples = make_samples([" ".join(f"w{number}" for number in range(3, 53))], tokenizer, 32, 256, "text")
    assert torch.cat(samples.calibration)[:, 1:].flatten().tolist() == [*range(3, 23), *range(33, 53)]
    assert [sequence.tolist() for sequence in samples.held_out] == [[[1, *range(23, 33)]]]
    with pytest.raises(ValueError, match="too few"):
        make_samples(["w3 w4"], tokenizer, 32, 256, "text")


def test_chats_go_through_the_template_with_one_first_token(tokenizer, monkeypatch):
    chats = [Chat([{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7"}], {})] * 9
    assert make_samples(chats, tokenizer, 1, 8, "chats").calibration[0].tolist() == [[1, 5, 6, 7, 2, 5, 6, 7]]
    monkeypatch.setattr(tokenizer, "chat_template", "<s>{% for turn in messages %} w99 {{ turn.content }}{% endfor %}")
    assert make_samples(chats, tokenizer, 1, 8, "chats").calibration[0].tolist() == [[1, 99, 5, 6, 99, 7, 2, 99]]


def test_a_few_chats_that_the_template_refuses_are_left_out_and_many_are_an_error(tokenizer, monkeypatch):
    template = "{{ messages[0].content if messages[0].role == 'user' else raise_exception('users first') }}"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    good, bad = (Chat([{"role": role, "content": "w5 w6"}], {}) for role in ("user", "assistant"))
    with pytest.warns(UserWarning, match="1 of 21 drawn chats are left out.*users first"):
        make_samples([bad] + [good] * 20, tokenizer, 1, 8, "chats")
    with pytest.raises(ValueError, match="users first"):
        make_samples([bad, good] * 20, tokenizer, 1, 8, "chats")
