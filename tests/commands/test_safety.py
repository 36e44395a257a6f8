import json
from pathlib import Path

import pytest
import torch

from diffpace.results.schema import Inputs
from diffpace.results.secrets import scrubbed, scrubbed_text
from tests import models

TOKEN = "hf_" + "x" * 34


def test_no_secret_reaches_a_result_a_page_or_env(diffpace, function_model, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("NCCL_PLUGIN_PASSWORD", "correct horse")
    model = function_model("assert not dist.is_initialized(), 'correct horse'")
    outcome = diffpace("bench", model, "--prompt", f"a cat {TOKEN}", "--out=run", "--json")
    assert "AssertionError: <hidden>" in outcome.json["cases"][0]["error"]
    stored = [file.read_text() for file in Path("run").rglob("*") if file.is_file()]
    for text in (*stored, outcome.out, diffpace("env").out, diffpace("env", "--json").out):
        assert TOKEN not in text and "correct horse" not in text


def test_what_counts_as_a_secret():
    inputs = Inputs(
        prompts=["a secret garden, 50% token economy", "mail to a@b.org"],
        image="https://ann:pw@example.org/a.png?size=2&access_token=abc&v=1",
        arguments={"api_key": "abc", "max_tokens": 5, "nested": {"Password": 1}},
    )
    clean = scrubbed(inputs)
    assert clean.prompts == inputs.prompts
    assert clean.image == "https://<hidden>@example.org/a.png?size=2&access_token=<hidden>&v=1"
    assert clean.arguments == {"api_key": "<hidden>", "max_tokens": 5, "nested": {"Password": "<hidden>"}}


@pytest.mark.parametrize(
    "text",
    [
        "refused {'api_key': 'SECRET', 'size': 2}",
        '{"headers": {"Authorization": "SECRET"}, "accessToken": "SECRET"}',
        'body: "{\\"client_secret\\": \\"SECRET\\"}"',
        "[(b'x-api-key', b'SECRET'), (b'host', b'example.org')]",
        "Client(token='SECRET', retries=2)",
        "Authorization: SECRET",
        "sent Bearer SECRET to the service",
        "password: SECRET",
        "Incorrect API key provided: SECRET",
        "running fetch --token SECRET failed",
        "403 for url https://example.org/a?sv=1&sig=SECRET&v=2",
        "https://example.org/a?X-Amz-Credential=SECRET&key=SECRET",
        "cannot reach postgres://SECRET@example.org/db",
    ],
)
def test_secrets_as_errors_quote_them(text):
    secret = "me:made-up/0001" if "@" in text else "made-up/0001"
    assert scrubbed_text(text.replace("SECRET", secret)) == text.replace("SECRET", "<hidden>")


@pytest.mark.parametrize(
    "text",
    [
        "a secret 1920s-era bar",
        "the ring bearer standing, signature: none",
        "http://host:8080/a@b?size=2",
        "max_tokens=5",
    ],
)
def test_ordinary_text_stays(text):
    assert scrubbed_text(text) == text


def test_an_error_is_cleaned_before_it_is_cut(diffpace, function_model):
    model = function_model("assert not dist.is_initialized(), '.' * 490 + 'correct-horse-battery'")
    outcome = diffpace("bench", model, "--arg=api_key=correct-horse-battery", "--out=run")
    for text in (Path("run/result.json").read_text(), Path("run/report.html").read_text(), outcome.out, outcome.err):
        assert "AssertionError" in text and "correct-h" not in text


def test_a_variable_that_holds_a_key_is_hidden_in_every_spelling(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "correct/horse")
    assert scrubbed_text("correct/horse in /v1/correct%2Fhorse") == "<hidden> in /v1/<hidden>"


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize("option", ["model", "--lora", "--denoiser"])
def test_pickled_weights_are_never_opened(diffpace, saved, option):
    if option == "model":
        models.pipeline("flux")[0].save_pretrained("pickled")
        Path("pickled/transformer/diffusion_pytorch_model.safetensors").unlink()
        torch.save(Trap(), "pickled/transformer/diffusion_pytorch_model.bin")
        arguments = ["pickled"]
    else:
        torch.save(Trap(), "weights.bin")
        arguments = [saved("flux"), option, "weights.bin"]
    outcome = diffpace("run", *arguments, "--size=32", "--steps=1")
    assert outcome.status == 2 and "safetensors" in outcome.err
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    "entry", [{"_class_name": ["custom", "Mine"]}, {"transformer": ["custom", "Mine"]}, {"vae": ["custom", "Mine"]}]
)
def test_code_in_a_models_folder_is_never_run(diffpace, entry):
    models.pipeline("flux")[0].save_pretrained("model")
    for folder in ("model", "model/transformer", "model/vae"):
        Path(folder, "custom.py").write_text("open('sprung', 'w')\nclass Mine: ...")
    index = Path("model/model_index.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | entry))
    outcome = diffpace("run", "model", "--size=32", "--steps=1")
    assert outcome.status == 2 and "file.py:function" in outcome.err
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bench", "--steps=100001"], "at most 100000"),
        (["bench", "--batch=4097"], "at most 4096"),
        (["bench", "--size=32769"], "to 32768"),
        (["bench", "--plan=dp=65537"], "65536"),
        (["estimate", "--devices=2048"], "1024"),
        (["bench", "--prompts=huge.txt"], "larger than 128 MiB"),
        (["report", "huge.txt"], "larger than 128 MiB"),
    ],
)
def test_limits(diffpace, arguments, words):
    with Path("huge.txt").open("wb") as file:
        file.truncate(1 << 40)
    outcome = diffpace(*arguments)
    assert outcome.status == 2 and words in outcome.err


def test_workers_cannot_fetch_kernels(diffpace, function_model):
    outcome = diffpace("run", function_model("if dist.is_initialized(): import kernels"), "--json")
    assert "import of kernels halted" in outcome.json["cases"][0]["error"]
