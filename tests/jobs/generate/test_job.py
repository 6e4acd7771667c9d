import datetime
import json
import re
import shutil
import types

import numpy as np
import pytest

from jaxfront._io.store._document import Format, write_document
from jaxfront._jobs.generate import _input, _work
from jaxfront._run.workdir._workdir import Workdir
from tests.tiny_model import BEGIN, CONFIG, END, TEMPLATE, random_tensors, reference_logits, save
from tests.unoptimised import compiling_unoptimised

PROMPTS = ["One", "Twenty-two, and a bit", "Drei é", "One"]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generate")
    (folder / "prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")
    return types.SimpleNamespace(
        model=save(folder / "model", template=TEMPLATE), prompts=folder / "prompts.txt"
    )


@pytest.fixture(scope="module")
def generate(jaxfront, given):
    def generate(workdir, *flags):
        small = ["--max_tokens=5", "--batch_size=2", "--prefill_chunk=16", "--checkpoint_every=1"]
        files = [f"--workdir={workdir}", f"--model={given.model}", f"--prompts={given.prompts}"]
        return jaxfront("generate", *files, *small, *flags)

    # test_batcher.py runs the real kernels, and test_decoder.py shows that the
    # invariant decoder gives them nothing to reorder.
    with compiling_unoptimised():
        yield generate


@pytest.fixture(scope="module")
def first(generate, tmp_path_factory):
    """A finished run, which tests must not change."""
    workdir = tmp_path_factory.mktemp("first")
    outcome = generate(workdir, "--json")
    assert outcome.status == 0, outcome.err
    return types.SimpleNamespace(workdir=workdir, results=outcome.results)


@pytest.mark.parametrize(
    ("flags", "before", "after"),
    [
        ([], [BEGIN, *b"u:"], [END, *b"a:"]),
        (["--system=Hm"], [BEGIN, *b"s:Hm", END, *b"u:"], [END, *b"a:"]),
        (["--nochat"], [BEGIN], []),
    ],
)
def test_texts_are_the_greedy_continuations_in_the_file_s_order(generate, tmp_path, flags, before, after):
    results = generate(tmp_path, "--order=longest", "--json", *flags).results
    lines = lines_of(tmp_path / "completions.jsonl")
    for prompt, text, line in zip(PROMPTS, results["texts"], lines, strict=True):
        sequence = [*before, *prompt.encode(), *after, *line["tokens"][:-1]]
        expected = reference_logits(CONFIG, random_tensors(CONFIG), sequence)[-5:].argmax(1).tolist()
        assert (line["prompt"], line["tokens"], line["finish"]) == (prompt, expected, "length")
        assert text == line["text"] == bytes(t for t in expected if t < 256).decode(errors="replace")


def test_the_log_has_the_logits_of_every_new_token(first):
    records = [
        line for line in lines_of(first.workdir / "fingerprints.jsonl") if line.get("tensor") == "logits"
    ]
    for line in lines_of(first.workdir / "completions.jsonl"):
        own = [record for record in records if record["request"] == line["request"]]
        assert not {record["argmax"] for record in own} & {*line["tokens"]}
        assert [record["position"] - line["prompt_tokens"] for record in own] == [-1, 0, 1, 2, 3]
        assert [record["stage"] for record in own] == ["prefill", *["decode"] * 4]


def test_logging_more_changes_no_bit(generate, first, tmp_path):
    assert generate(tmp_path, "--tap_layers", "--md5", "--clear_tokens").status == 0
    plain, full = (lines_of(workdir / "fingerprints.jsonl") for workdir in (first.workdir, tmp_path))

    def digests(log, tensor):
        return [line["digest"] for line in log if line.get("tensor") == tensor and "digest" in line]

    assert digests(full, "logits") == digests(plain, "logits")
    assert len(digests(full, "probs")) == first.results["new_tokens"]
    fed = first.results["prompt_tokens"] + first.results["new_tokens"] - len(PROMPTS)
    assert len(digests(full, "layers/0")) == len(digests(full, "layers/1")) == fed


@pytest.mark.slow
def test_invariant_runs_line_up_whatever_the_batch_and_the_file_s_order(generate, jaxfront, tmp_path):
    (tmp_path / "other.txt").write_text("\n".join(PROMPTS[::-1]), encoding="utf-8")
    flags = ["--invariant", "--temperature=1.5", "--top_k=50", "--top_p=0.95", "--tap_layers", "--json"]
    alone = [*flags, "--batch_size=1", "--prefill_chunk=1"]
    batched = [*flags, "--batch_size=4", f"--prompts={tmp_path / 'other.txt'}", "--order=shuffled"]
    a, b = generate(tmp_path / "a", *alone).results, generate(tmp_path / "b", *batched).results
    assert jaxfront("diff", tmp_path / "a", tmp_path / "b").status == 0
    assert (a["digest"], a["texts"][1:3]) == (b["digest"], b["texts"][2:0:-1])
    assert a["texts"][0] != a["texts"][3], "A repeated prompt gets another sample."
    assert generate(tmp_path / "c", *batched, "--seed=1").results["digest"] != b["digest"]
    assert jaxfront("diff", tmp_path / "a", tmp_path / "c", "--json").results["first"]["tensor"] == "token"


def test_a_table_of_prompts_gives_the_same_run(generate, first, tmp_path):
    (path := tmp_path / "p.csv").write_text("\n".join(["prompt", *(f'"{p}"' for p in PROMPTS)]), "utf-16")
    outcome = generate(tmp_path / "new", f"--prompts={path}", "--json")
    assert outcome.results["digest"] == first.results["digest"]


def as_version_1(workdir):
    """Takes from a run's files the flags that version 1 did not have, and `--notable`."""
    young = ("prompt_settings", "tokenizer_settings", "generation_config", "repetition_penalty", "date")
    stored = Workdir(workdir).description()
    flags = {name: value for name, value in stored["flags"].items() if name not in young} | {"table": None}
    content = {name: stored[name] for name in ("command", "input", "environment")} | {"flags": flags}
    write_document(workdir / "environment.json", Format("jaxfront.workdir", 1), content)
    lines = (workdir / "flags.txt").read_text().splitlines(keepends=True)
    kept = [line for line in lines if not re.match(f"--(no)?(table|{'|'.join(young)})", line)]
    (workdir / "flags.txt").write_text("".join(kept))


@pytest.mark.slow
@pytest.mark.parametrize("prompts", ["Prompt\nab", '{"prompt": "ab", "max_tokens": 1, "temperature": 2}'])
def test_a_run_of_version_1_keeps_its_reading_of_prompts_and_model(generate, jaxfront, tmp_path, prompts):
    model = save(tmp_path / "model", template="{{ strftime_now is defined }}" + TEMPLATE)
    (model / "added_tokens.json").write_text('{"ab": 258}')
    (model / "generation_config.json").write_text('{"repetition_penalty": 9, "num_beams": 2}')
    (tmp_path / "p.txt").write_text(prompts)
    workdir, flags = tmp_path / "run", [f"--model={model}", f"--prompts={tmp_path / 'p.txt'}", "--json"]
    old = [
        "--notable",
        "--noprompt_settings",
        "--notokenizer_settings",
        "--nogeneration_config",
        "--date=none",
    ]
    digest = generate(workdir, *flags, *old).results["digest"]
    as_version_1(workdir)
    assert jaxfront("verify", workdir).status == 0
    for _ in range(2):  # As it was written, and once it has resumed
        (workdir / "results.json").unlink()
        assert generate(workdir, *flags).results["digest"] == digest


def test_a_run_keeps_the_day_on_which_it_began(generate, jaxfront, first, tmp_path, monkeypatch):
    def make_it(day):
        today = types.SimpleNamespace(today=lambda: datetime.date(2024, 2, day))
        monkeypatch.setattr(_input, "datetime", types.SimpleNamespace(date=today))

    model = save(tmp_path / "model", template="{{ strftime_now('%d') }}" + TEMPLATE)
    workdir, flags = tmp_path / "run", [f"--model={model}", "--json"]
    make_it(28)
    digest = generate(workdir, *flags).results["digest"]
    tokens = lines_of(workdir / "completions.jsonl")[0]["tokens"]
    fed = [*b"28", BEGIN, *b"u:One", END, *b"a:", *tokens[:-1]]
    assert reference_logits(CONFIG, random_tensors(CONFIG), fed)[-5:].argmax(1).tolist() == tokens
    make_it(29)
    assert jaxfront("verify", workdir).status == 0
    (workdir / "results.json").unlink()
    assert generate(workdir, *flags).results["digest"] == digest
    generate(tmp_path / "later", *flags)
    assert jaxfront("diff", workdir, tmp_path / "later").status == 1
    assert generate(tmp_path / "dated", *flags, "--date=2024-02-28").results["digest"] == digest
    assert "--date" not in (first.workdir / "flags.txt").read_text()


def test_the_model_s_settings_for_choosing_tokens_count_or_are_refused(generate, given, first, tmp_path):
    model = shutil.copytree(given.model, tmp_path / "model")

    def run(name, *flags, **settings):
        (model / "generation_config.json").write_text(json.dumps(settings))
        return generate(tmp_path / name, f"--model={model}", "--json", *flags)

    assert run("a", repetition_penalty=5, min_p=0.1).results["digest"] != first.results["digest"]
    for prompt, line in zip(PROMPTS, lines_of(tmp_path / "a" / "completions.jsonl"), strict=True):
        fed = [BEGIN, *b"u:", *prompt.encode(), END, *b"a:", *line["tokens"][:-1]]
        for back, logits in zip(
            range(4, -1, -1), reference_logits(CONFIG, random_tensors(CONFIG), fed)[-5:], strict=True
        ):
            seen = fed[: len(fed) - back]
            logits[seen] = np.minimum(logits[seen] / 5, logits[seen] * 5)
            assert logits.argmax() == line["tokens"][4 - back]
    assert "min_p is 0.1" in run("b", "--temperature=1.5", min_p=0.1).err
    assert run("c", "--repetition_penalty=1", repetition_penalty=5).results["texts"] == first.results["texts"]
    assert re.search("suppress_tokens is .*--nogeneration_config", run("d", suppress_tokens=[3]).err)
    assert run("d", "--nogeneration_config", suppress_tokens=[3]).results["texts"] == first.results["texts"]


def test_a_request_s_own_seed_decides_its_sample(generate, tmp_path):
    lines = [{"prompt": "One", "seed": seed} for seed in (5, 5, 6, 6)]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    texts = generate(
        tmp_path / "w", f"--prompts={tmp_path / 'p.jsonl'}", "--temperature=1.5", "--json"
    ).results["texts"]
    assert texts[0] == texts[1] != texts[2] == texts[3]


def test_a_request_s_own_settings_count_or_are_refused(generate, first, tmp_path):
    def run(name, *flags, **fields):
        (path := tmp_path / "p.jsonl").write_text(
            "\n".join(json.dumps({"prompt": prompt, **fields}) for prompt in PROMPTS)
        )
        return generate(tmp_path / name, f"--prompts={path}", "--json", *flags)

    own = run("own", max_new_tokens=2, system="Hm", temperature=0, n=1).results
    assert own["digest"] == run("flags", "--max_tokens=2", "--system=Hm").results["digest"]
    assert own["finishes"] == ["length"] * 4
    assert "has changed" in run("own", max_new_tokens=3, system="Hm").err
    for name, value in {"temperature": 0.7, "tools": [{}], "input": "More", "stop": ["a", "b"]}.items():
        assert re.search(f'line 1: "{name}" is .*--noprompt_settings', run("no", **{name: value}).err)
    assert run("no", "--noprompt_settings", max_tokens=1, n=2).results["digest"] == first.results["digest"]


def test_a_text_ends_at_a_stop_token_or_with_the_context(generate, given, first, tmp_path):
    tokens = lines_of(first.workdir / "completions.jsonl")[0]["tokens"]
    model = shutil.copytree(given.model, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[0]}))
    outcome = generate(tmp_path / "a", f"--model={model}", "--json")
    assert (outcome.results["texts"][0], outcome.results["finishes"][0]) == ("", "stop")
    ignoring = generate(tmp_path / "b", f"--model={model}", "--ignore_eos", "--json")
    assert ignoring.results["texts"] == first.results["texts"]
    (model / "config.json").write_text(json.dumps(CONFIG | {"max_position_embeddings": 28}))
    flags = [f"--model={model}", "--ignore_eos", "--json"]
    assert generate(tmp_path / "c", *flags).results["finishes"] == ["length", "context", "length", "length"]


def test_stop_cuts_the_texts_that_hold_it_and_no_other(generate, first, tmp_path):
    whole = first.results["texts"]
    stop = next(c for text in whole for c in text[:-1] if c.isascii() and c.isalnum())
    results = generate(tmp_path, f"--stop={stop}", "--json").results
    assert results["texts"] == [text.partition(stop)[0] for text in whole]
    assert results["finishes"] == ["stop" if stop in text else "length" for text in whole]
    assert "length" in results["finishes"]
    assert results["new_tokens"] < first.results["new_tokens"]


def test_an_interrupted_run_resumes_to_the_same_bytes(generate, first, tmp_path, monkeypatch):
    record_pass, steps = _work.record_pass, []

    def interrupting(log, step, *arguments, **keywords):
        steps.append(step)
        if len(steps) == first.results["steps"] - 1:
            raise KeyboardInterrupt
        record_pass(log, step, *arguments, **keywords)

    monkeypatch.setattr(_work, "record_pass", interrupting)
    assert generate(tmp_path).status == 130
    assert "Resuming from step" in generate(tmp_path).err
    assert steps.count(0) == 1
    for name in ("fingerprints.jsonl", "completions.jsonl"):
        assert (tmp_path / name).read_bytes() == (first.workdir / name).read_bytes()
    assert [line["step"] for line in lines_of(tmp_path / "metrics.jsonl")] == sorted(set(steps))


def test_a_finished_run_gives_its_results_and_refuses_other_flags(generate, jaxfront, first):
    again = jaxfront(
        "generate", f"--workdir={first.workdir}", f"--flagfile={first.workdir}/flags.txt", "--json"
    )
    assert again.results == first.results
    summary = generate(first.workdir).out
    assert f"[{first.results['requests'][2]}] Drei é" in summary
    assert summary.replace("\n", "").replace("\t", "").isprintable()
    assert "--batch_size was 2 and is 3" in generate(first.workdir, "--batch_size=3").err


def test_another_user_verifies_a_run_and_its_tokens(generate, jaxfront, tmp_path, monkeypatch):
    generate(tmp_path, "--temperature=1")
    monkeypatch.setenv("JAXFRONT_LOG_SECRET", "another" * 5)
    assert jaxfront("verify", tmp_path).status == 0
    completions = tmp_path / "completions.jsonl"
    completions.write_text(completions.read_text().replace('"tokens": [', '"tokens": [1', 1))
    assert jaxfront("verify", tmp_path, f"--scratch={tmp_path}").status == 1


def test_verify_reruns_and_notices_edits_and_other_weights(generate, jaxfront, given, tmp_path):
    model, prompts = shutil.copytree(given.model, tmp_path / "model"), shutil.copy(given.prompts, tmp_path)
    workdir = tmp_path / "run"
    generate(workdir, f"--model={model}", f"--prompts={prompts}")
    assert jaxfront("verify", workdir).status == 0
    (tmp_path / "prompts.txt").unlink()
    assert jaxfront("verify", workdir, f"--data={given.prompts}").status == 0
    save(model, tensors={name: -t for name, t in random_tensors(CONFIG).items()}, template=TEMPLATE)
    assert "is not what the run" in jaxfront("verify", workdir, f"--data={given.prompts}").err
    shutil.copy(given.prompts, tmp_path)
    assert "has changed" in generate(workdir, f"--model={model}", f"--prompts={prompts}").err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--top_p=0.9"], "Give a --temperature"),
        (["--temperature=nan"], "--temperature is nan"),
        (["--temperature=1", "--top_p=0"], "--top_p is 0"),
        (["--date=yesterday"], "--date is 'yesterday'"),
        (["--repetition_penalty=0"], "--repetition_penalty is 0"),
        (["--nochat", "--system=Hm"], "--system belongs to a chat"),
        (["--system=" + "x" * 180], "line 2: the prompt has 210 tokens"),
        (["--prompts=/no/such/file"], "no such file"),
        (["--model=/no/such/folder"], "neither a folder nor"),
        (["--revision=main"], "is a folder"),
    ],
)
def test_bad_input_is_refused_before_a_workdir_is_made(generate, tmp_path, flags, words):
    outcome = generate(tmp_path / "run", *flags)
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "run").exists()


def test_broken_weights_stop_the_run(generate, tmp_path):
    tensors = random_tensors(CONFIG)
    tensors["lm_head.weight"][7, 0] = np.nan
    outcome = generate(tmp_path / "run", f"--model={save(tmp_path / 'model', tensors=tensors)}")
    assert (outcome.status, "not finite" in outcome.err) == (2, True)


@pytest.mark.large
def test_the_default_model_knows_the_capital_of_france(jaxfront, tmp_path):
    (tmp_path / "p.txt").write_text("What is the capital of France?")
    outcome = jaxfront(
        "generate", f"--workdir={tmp_path}", f"--prompts={tmp_path}/p.txt", "--invariant", "--json"
    )
    assert outcome.results["texts"] == ["The capital of France is Paris."]
