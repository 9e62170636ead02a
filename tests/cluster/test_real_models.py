"""The examples of compiled models and of token generation, on the smallest real models."""

import gc
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import requests
from PIL import Image
from ray import serve

from testkit.actors import inside, replicas, stats
from testkit.apps import QUICK_EXIT
from testkit.cluster import wait_until
from tests.cluster.helpers import post

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
GPT = "distilbert/distilgpt2"


@pytest.mark.release
def test_a_compiled_model_compiles_nothing_once_it_is_ready(cluster):
    from examples import compiled

    def graphs():
        from torch._dynamo.utils import counters

        return counters["stats"]["unique_graphs"]

    # This backend traces each shape as the default does, but builds no code for it.
    load = partial(compiled.Encoder, backend="eager")
    serve.run(compiled.Queries.options(**QUICK_EXIT).bind(load))
    (replica,) = replicas("Queries")
    assert inside(replica, graphs) == len(compiled.SIZES)
    texts = [f"query number {number}" for number in range(45)]
    with ThreadPoolExecutor(len(texts)) as pool:
        together = list(pool.map(partial(post, cluster), texts))
    alone = [post(cluster, text) for text in texts[::11]]
    assert torch.allclose(torch.tensor(together[::11]), torch.tensor(alone), atol=1e-5)
    assert len({tuple(vector) for vector in together}) == len(texts)
    assert inside(replica, graphs) == len(compiled.SIZES)


def test_a_sequence_that_leaves_during_a_step_keeps_no_cache_and_harms_no_other():
    from examples.language_model import LanguageModel, Sequence

    model = LanguageModel(GPT)
    leaving, staying, alone = (Sequence(prompt, 5) for prompt in ([1, 2], [3, 4, 5], [3, 4, 5]))
    model.advance([leaving, staying])
    model._model.transformer.h[2].register_forward_hook(lambda *_: leaving.free())
    model.advance([leaving, staying])
    assert not leaving.cache
    # A batch that was formed before it left may begin after.
    model.advance([leaving, staying])
    assert not leaving.cache
    assert staying.output == [model.advance([alone])[0] for _ in range(3)]


def test_the_chat_example_with_openais_client(cluster):
    from examples import chat
    from examples.language_model import LanguageModel, Sequence

    class Recording(LanguageModel):
        def __init__(self):
            torch.set_num_threads(1)
            super().__init__(GPT)
            self.steps = []

        def advance(self, sequences):
            self.steps.append({tuple(each.prompt) for each in sequences})
            return super().advance(sequences)

    def ask(text, **more):
        messages = [{"role": "user", "content": text}]
        return client.chat.completions.create(model="any", messages=messages, **more)

    def streamed(text, most):
        chunks = [
            each.choices[0] for each in ask(text, max_tokens=most, temperature=0, stream=True)
        ]
        assert (chunks[0].delta.role, chunks[-1].finish_reason) == ("assistant", "length")
        return "".join(each.delta.content or "" for each in chunks)

    def steps_taken():
        return inside(replica, lambda: serve.get_replica_context().servable_object.model.steps)

    def caches():
        return sum(type(each) is Sequence and bool(each.cache) for each in gc.get_objects())

    serve.run(chat.Chat.options(**QUICK_EXIT).bind(Recording))
    (replica,) = replicas("Chat")
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0)

    # This reader takes nothing while the others are served, and then leaves.
    unread = ask("Once upon a time", max_tokens=1000, temperature=0, stream=True)
    texts = [f"Chapter {number}. {'Café ' * (number % 4)}The story" for number in range(20)]
    lengths = [4 + 5 * (number % 3) for number in range(20)]
    with ThreadPoolExecutor(len(texts)) as pool:
        answers = list(pool.map(streamed, texts, lengths))
    assert inside(replica, caches) == 1
    unread.close()
    wait_until(lambda: not inside(replica, caches), 20)

    steps = steps_taken()
    assert 1 < max(map(len, steps)) <= chat.MOST_SEQUENCES
    for sequence in set().union(*steps):
        its = [index for index, step in enumerate(steps) if sequence in step]
        assert its == [*range(its[0], its[-1] + 1)]

    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT)
    plain = transformers.AutoModelForCausalLM.from_pretrained(GPT)
    for text, most, answer in list(zip(texts, lengths, answers, strict=True))[::2]:
        prompt = tokenizer(f"{text}\n", return_tensors="pt")
        tokens = plain.generate(**prompt, max_new_tokens=most, do_sample=False)[0, -most:]
        assert answer == tokenizer.decode(tokens)

    whole = ask(texts[1], max_completion_tokens=lengths[1], temperature=0)
    assert (whole.choices[0].message.content, whole.usage.completion_tokens) == (answers[1], 9)
    assert (
        len({ask("A", max_tokens=3, temperature=2).choices[0].message.content for _ in "abc"}) > 1
    )
    with pytest.raises(openai.BadRequestError, match="lower max_tokens"):
        ask("word " * 1100)
    with pytest.raises(openai.BadRequestError, match="presence_penalty"):
        ask("Hi", presence_penalty=1)

    def contents(**more):
        return [each.message.content for each in ask(texts[1], max_tokens=9, **more).choices]

    assert [each.id for each in client.models.list()] == [GPT]
    assert contents(top_p=0, stop=None) == answers[1:2]
    assert len(set(seeded := contents(seed=7, n=3, top_p=0.95))) == 3
    assert seeded == contents(seed=7, n=3, top_p=0.95) != contents(seed=8, n=3, top_p=0.95)
    # This stop begins inside one token, and ends inside another.
    stop = answers[1][len(answers[1]) // 2 :][:7]
    before = answers[1].partition(stop)[0]
    assert contents(temperature=0, stop=stop) == [before]
    options = {"stream": True, "stream_options": {"include_usage": True}, "n": 2}
    *chunks, last = ask(texts[1], max_tokens=9, temperature=0, stop=["?!", stop], **options)
    for index in 0, 1:
        its = [each.choices[0] for each in chunks if each.choices[0].index == index]
        assert "".join(each.delta.content or "" for each in its) == before
        assert its[-1].finish_reason == "stop"
    assert (last.choices, last.usage.completion_tokens) == ([], len(chunks) - 2)


@pytest.mark.release
def test_the_reranker_and_the_image_classifier(cluster):
    from examples import images, reranker

    serve.run(reranker.app, name="ranks", route_prefix="/rank")
    passages = ["Bread is baked in an oven."] * 40 + ["Berlin has 3.5 million inhabitants."]
    ranked = post(
        cluster, {"query": "How many people live in Berlin?", "passages": passages}, "/rank"
    )
    assert (ranked[0]["index"], len(ranked)) == (40, 41)
    assert stats(replicas("CrossEncoder", "ranks")[0], "serve_ext_list_size")

    def classified(body):
        return requests.post(f"{cluster.url}/see", data=body, timeout=120)

    def drawn(number):
        Image.effect_mandelbrot((320, 240), (-2, -1, number, 1), 30).save(
            file := io.BytesIO(), "PNG"
        )
        return file.getvalue()

    serve.run(images.app, name="images", route_prefix="/see")
    bodies = [drawn(number % 3) for number in range(12)]
    with ThreadPoolExecutor(len(bodies)) as pool:
        together = [each.json() for each in pool.map(classified, bodies)]
    alone = [classified(body).json() for body in bodies[:3]] * 4
    assert [each["label"] for each in together] == [each["label"] for each in alone]
    assert [each["chance"] for each in together] == pytest.approx(
        [e["chance"] for e in alone], 1e-3
    )
    assert classified(b"no image").status_code == 400
    for app, name in ("ranks", "Reranker"), ("images", "Decoder"):
        assert stats(replicas(name, app)[0], "window")


@pytest.mark.release
def test_each_customer_has_a_head_of_its_own(cluster, tmp_path):
    pytest.importorskip("onnxruntime")
    from examples import heads, minilm

    def ask(customer, text):
        headers = {"serve_multiplexed_model_id": customer}
        return requests.post(cluster.url, json=text, headers=headers, timeout=60)

    heads.train(tmp_path, minilm.Encoder(minilm.download()), heads.EXAMPLES)
    serve.run(heads.build({"folder": str(tmp_path)}))
    assert ask("bank", "Somebody took my credit card").json() == {"label": "card"}
    assert ask("shop", "My package has not come").json() == {"label": "delivery"}
    assert ask("../shop", "Hello").status_code == 404
