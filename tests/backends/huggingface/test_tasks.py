"""Each kind of task, on tiny models in this process, so that a test can choose the batches."""

import base64
import io
import json
import socket
import wave
from unittest import mock

import numpy as np
import pytest
import transformers as hf
from huggingface_models import (
    SPEECH,
    assert_close,
    save,
    save_image_model,
    save_text_model,
    transcoded,
)
from PIL import Image

from pyruntime._worker import InferenceRequest, Tensor, TritonError
from pyruntime.backends.base import Instance, LoadError
from pyruntime.backends.huggingface import media
from pyruntime.backends.huggingface.backend import HuggingFaceBackend
from pyruntime.backends.huggingface.loading import HuggingFaceSettings

TEXTS = ["good", "this film is very very bad", "one two film"]


def config_of(**parameters):
    return {
        "name": "m",
        "max_batch_size": 8,
        "instance_group": [{"count": 1}],
        "parameters": {key: {"string_value": str(value)} for key, value in parameters.items()},
    }


def instance_of(folder):
    return Instance("m", 1, folder.parent, "m_0", 4)


def settings_of(folder, **parameters):
    return HuggingFaceSettings(config_of(**parameters), instance_of(folder))


class Model:
    """Counts the forward passes."""

    def __init__(self, folder, **parameters):
        self.backend = HuggingFaceBackend(instance_of(folder))
        with mock.patch("torch.set_num_interop_threads"):  # allowed only once in a process
            self.backend.load(config_of(**parameters))
        self.passes = []
        self.backend._pipeline.model.register_forward_hook(lambda *_: self.passes.append(1))

    def execute(self, *requests):
        self.passes.clear()
        return [outcome(response) for response in self.backend.execute(list(requests))]


def outcome(response):
    if response.has_error():
        return response.error()
    (output,) = response.output_tensors()
    return [json.loads(row) for (row,) in output.as_numpy()]


def request(parameters=None, **inputs):
    """An input is its elements, or those and a content type."""
    tensors = []
    for name, given in inputs.items():
        data, content_type = given if isinstance(given, tuple) else (given, None)
        array = data if isinstance(data, np.ndarray) else np.array(data, object)
        if array.dtype == object:
            array.flat = [one.encode() if isinstance(one, str) else one for one in array.flat]
        tensors.append(Tensor(name, array, {"content_type": content_type} if content_type else {}))
    return InferenceRequest(
        model_name="m", inputs=tensors, requested_output_names=[], parameters=parameters
    )


def as_json(value):
    return [json.dumps(value)], "hg_json"


def refusal(model, one):
    (error,) = model.execute(one)
    assert error.code() == TritonError.INVALID_ARG, error.message()
    return error.message()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "1").mkdir()
    return tmp_path / "1"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier") / "1"
    return Model(save_text_model(folder, hf.BertForSequenceClassification))


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    return Model(save_text_model(tmp_path_factory.mktemp("llama") / "1", hf.LlamaForCausalLM))


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return Model(save_image_model(tmp_path_factory.mktemp("vit") / "1"))


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("whisper") / "1", pretrained_model="openai/whisper-tiny")


LABELS = {"id2label": {0: "contradiction", 1: "entailment"}, "label2id": {"entailment": 1}}


@pytest.mark.parametrize(
    ("model_class", "task", "suffix", "keywords"),
    [
        (hf.BertForSequenceClassification, "sentiment-analysis", "", {}),
        (hf.BertForSequenceClassification, "text-classification", "", {"top_k": 2}),
        (hf.BertForTokenClassification, "ner", "", {"aggregation_strategy": "simple"}),
        (hf.BertForMaskedLM, "fill-mask", " [MASK]", {}),
        (hf.BertForMaskedLM, "fill-mask", " [MASK] [MASK]", {"top_k": 2}),
        (
            hf.BertForSequenceClassification,
            "zero-shot-classification",
            "",
            {"candidate_labels": ["good", "bad"]},
        ),
    ],
)
def test_a_batch_gives_what_the_pipeline_gives_each_request(
    folder, model_class, task, suffix, keywords
):
    model = Model(save_text_model(folder, model_class, **LABELS), task=task)
    texts = [text + suffix for text in TEXTS]
    options = {name: as_json(value) for name, value in keywords.items()}
    found = model.execute(
        request(args=texts[:1], **options),
        request(array_inputs=texts[1:], **options),
        request(array_inputs=texts[:1], **options),
    )
    assert len(model.passes) == 1

    pipeline = hf.pipeline(task, str(folder))
    for results, subject in zip(found, [texts[0], texts[1:], texts[:1]], strict=True):
        expected = json.loads(json.dumps(pipeline(subject, **keywords), default=float))
        assert_close(results, expected if isinstance(expected, list) else [expected])


def test_requests_with_other_options_do_not_share_them(classifier):
    one, two = classifier.execute(request(args=["good"]), request(args=["good"], top_k=["2"]))
    assert (len(one), len(two)) == (1, 2)


def test_a_model_that_padding_would_change_is_not_padded(folder):
    model = Model(save_text_model(folder, hf.FNetForSequenceClassification))
    requests = [request(args=[text]) for text in TEXTS]
    assert model.execute(*requests) == [model.execute(one)[0] for one in requests]


def test_a_model_whose_attention_follows_the_padded_length_is_not_padded(folder):
    sparse = {"block_size": 2, "num_random_blocks": 1, "attention_type": "block_sparse"}
    model = Model(save_text_model(folder, hf.BigBirdForSequenceClassification, **sparse))
    model.execute(request(args=["good film " * 20]), request(args=["bad film " * 40]))
    assert len(model.passes) == 2


@pytest.mark.parametrize(
    "bad", [["film " * 600], [b"\xff"], [""], (['{"text": "\\ud800"}'], "hg_jsonlist")]
)
def test_a_bad_request_fails_alone(classifier, bad):
    first, failed, last = classifier.execute(*(request(args=a) for a in (["good"], bad, ["bad"])))
    assert isinstance(failed, TritonError)
    assert_close([first, last], [classifier.execute(request(args=[t]))[0] for t in ("good", "bad")])


@pytest.mark.parametrize(
    "inputs",
    [
        {"inputs": ["good"]},
        {"array_inputs": (["good"], "raw")},
        {"args": ([base64.b64encode(b"good")], "base64")},
        {"args": ([base64.b64encode(b"good")], None), "parameters": {"content_type": "base64"}},
        {"args": ["good"], "parameters": {"content_type": "hf"}},
        {"args": (['{"text": "good"}'], "hg_jsonlist")},
        {"args": as_json({"text": "good"})},
        {"args": ["good"], "truncation": np.array([True])},
    ],
)
def test_content_types_say_how_to_read_a_tensor(classifier, inputs):
    assert classifier.execute(request(**inputs)) == classifier.execute(request(args=["good"]))


def test_several_args_are_several_subjects(classifier):
    assert classifier.execute(request(args=TEXTS)) == classifier.execute(request(inputs=TEXTS))


@pytest.mark.parametrize(
    ("inputs", "why"),
    [
        ({}, "no input"),
        ({"words": ["good"]}, "input 'words': no pipeline is given such an argument; send 'args'"),
        ({"args": ["film " * 600]}, "600 tokens, but the most is 512; shorten it, or add"),
        ({"args": ["good"], "top_k": []}, "input 'top_k': it has no elements"),
        ({"text": TEXTS, "text_pair": ["good"]}, "as many texts as 'text', which has 3"),
        ({"args": ["good"], "parameters": {"truncaton": True}}, "did you mean 'truncation'?"),
        ({"args": np.ones(2)}, "input 'args': it is float64, but the model takes text"),
        ({"args": (["good"], "pd")}, "content_type is 'pd'; use one of str, base64"),
        ({"args": (["{"], "hg_json")}, "input 'args': Expecting"),
        ({"args": ["good"], "inputs": ["bad"]}, "send only one"),
    ],
)
def test_a_refusal_says_what_would_work(classifier, inputs, why):
    assert why in refusal(classifier, request(**inputs))


@pytest.mark.parametrize(
    "count",
    [np.array([3]), ["3"], (["3"], "raw"), as_json(3)],
)
def test_an_option_is_the_value_that_it_spells(generator, count):
    ((result,),) = generator.execute(
        request(
            args=["one two"], max_new_tokens=count, do_sample=["false"], bad_words_ids=["[[0]]"]
        )
    )
    assert result["generated_text"].startswith("one two")
    assert len(generator.passes) <= 3


def test_a_requests_parameters_are_options(generator, classifier):
    generator.execute(request({"max_new_tokens": 3, "min_new_tokens": "3"}, args=["one two"]))
    assert len(generator.passes) == 3
    generator.execute(
        request({"max_new_tokens": 9, "min_new_tokens": 2}, args=["one"], max_new_tokens=["2"])
    )
    assert len(generator.passes) == 2
    one, two = classifier.execute(request(args=["good"]), request({"top_k": 2}, args=["good"]))
    assert (len(one), len(two)) == (1, 2)


def test_text_input_also_gets_the_text_that_follows(generator):
    asked = request({"max_new_tokens": 3, "do_sample": False}, text_input=["one two"])
    (response,) = generator.backend.execute([asked])
    ((result,),), ((text,),) = (one.as_numpy() for one in response.output_tensors())
    assert text == json.loads(result)["generated_text"]


def test_parameters_for_a_graphs_other_steps_are_left_to_them(vit):
    others = {"max_new_tokens": 3, "language": "en", "truncation": True, "tier": "gold"}
    others |= {"max_tokens": 3, "num_beam_groups": 2}
    (found,) = vit.execute(request(others | {"top_k": 1}, args=[picture("red")]))
    assert len(found) == 1


PAIRS = [["good film", "very bad"], ["one", "two two"]]
PAIR_OBJECTS = [{"text": text, "text_pair": pair} for text, pair in PAIRS]


@pytest.mark.parametrize(
    "inputs",
    [
        {"args": [json.dumps(one) for one in PAIR_OBJECTS]},
        {"args": PAIRS},
        {"array_inputs": (PAIRS, "str")},
        {"inputs": as_json(PAIRS)},
        {"text": ["good film", "one"], "text_pair": ["very bad", "two two"]},
    ],
)
def test_a_pair_of_texts_is_scored_as_a_pair(classifier, inputs):
    (found,) = classifier.execute(request(**inputs))
    assert_close(found, classifier.backend._pipeline(PAIR_OBJECTS))


def test_json_that_is_declared_a_string_stays_one(classifier):
    text = json.dumps(PAIR_OBJECTS[0])
    (found,) = classifier.execute(request(args=([text], "str")))
    assert_close(found, classifier.backend._pipeline(text))


@pytest.mark.parametrize(
    "inputs",
    [
        {"args": []},
        {"images": np.zeros((0, 1), object), "top_k": ["1"]},
        {"array_inputs": np.zeros((0, 3, 16, 16), np.uint8)},
        {"args": as_json([])},
        {"inputs": as_json([])},
    ],
)
def test_no_subjects_give_no_results(vit, classifier, inputs):
    for model in (vit, classifier):
        assert model.execute(request(**inputs)) == [[]]


def test_max_length_cuts_what_a_classifier_reads(folder):
    model = Model(save_text_model(folder, hf.BertForSequenceClassification), max_length=2)
    assert_close(*model.execute(request(args=["good film is bad"]), request(args=["good film"])))


def test_max_length_bounds_a_prompt_and_what_follows_it(folder):
    model = Model(save_text_model(folder, hf.LlamaForCausalLM, eos_token_id=None), max_length=5)
    model.execute(request(args=["one two"]))
    assert len(model.passes) == 3
    assert "max_length is 5" in refusal(model, request({"max_new_tokens": 4}, args=["one two"]))


def test_a_model_without_its_tokenizers_files_is_refused(folder):
    save(folder, hf.BertForSequenceClassification)
    with pytest.raises(LoadError, match="tokenizer"):
        Model(folder)


def test_a_model_without_weights_for_its_task_is_refused(folder):
    save_text_model(folder, hf.BertForMaskedLM)
    with pytest.raises(LoadError, match=r"no weights for classifier\.bias"):
        Model(folder, task="text-classification")
    assert Model(folder, task="feature-extraction").execute(request(args=["good"]))[0]


def test_a_generation_option_that_is_not_passed_on_is_refused(generator):
    asked = request({"num_beam_groups": 2}, args=["one"])
    assert "'num_beam_groups' cannot be set" in refusal(generator, asked)


def test_options_that_load_code_are_refused(generator, tmp_path):
    assert "no pipeline is given" in refusal(
        generator, request(args=["one"], custom_generate=[str(tmp_path)])
    )
    nested = as_json({"custom_generate": str(tmp_path), "trust_remote_code": True})
    assert "may not set ['custom_generate', 'trust_remote_code']" in refusal(
        generator, request(args=["one"], generate_kwargs=nested)
    )


def picture(color, file_format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", (20, 30), color).save(file, file_format)
    return file.getvalue()


def test_images_come_as_bytes_or_base64_and_share_a_batch(vit):
    red = base64.b64encode(picture("red")).decode()
    *reds, blue = vit.execute(
        request(args=[picture("red")]),
        request(args=([red], "pillow_image")),
        request(args=([red], "base64")),
        request(args=as_json(f"data:image/png;base64,{red}")),
        request(args=[picture("blue", "JPEG")]),
    )
    assert len(vit.passes) == 1
    assert_close(reds, vit.execute(request(args=[picture("red")])) * 4)
    assert blue[0]["score"] != pytest.approx(reds[0][0]["score"])


@pytest.mark.parametrize("medium", ["image", "audio"])
def test_text_is_never_taken_for_a_path_or_a_url(vit, whisper, tmp_path, medium):
    model, content = (vit, picture("red")) if medium == "image" else (whisper, SPEECH)
    path = tmp_path / "file.wav"
    path.write_bytes(content)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for place in (str(path), f"http://127.0.0.1:{listener.getsockname()[1]}/file.wav"):
            for inputs in (
                {"args": [place]},
                {"inputs": ([place], "str")},
                {"array_inputs": ([place], "raw")},
                {"args": as_json([[place]])},
                {"args": as_json({"image": place, "path": place, "raw": place})},
                {"args": [f"ffconcat version 1.0\nfile '{place}'\n"]},
                {
                    "args": [
                        f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{place}\n#EXT-X-ENDLIST"
                    ]
                },
            ):
                assert "input '" in refusal(model, request(**inputs))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "kind",
    [
        ("wav", "pcm_s16le", 8000),
        ("wav", "pcm_s24le", 48000, "stereo"),
        ("wav", "pcm_f32le", 44100),
        ("flac", "flac", 44100, "stereo"),
        ("mp3", "mp3", 44100),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000, "stereo"),
        ("ipod", "aac", 44100),
        ("aiff", "pcm_s16be", 22050),
    ],
)
def test_an_audio_file_of_any_usual_kind_gives_the_same_sound(kind):
    with wave.open(io.BytesIO(SPEECH)) as original:
        seconds = original.getnframes() / original.getframerate()
        loudness = (np.frombuffer(original.readframes(10**7), np.int16) / 32768).std()
    samples = media.audio(transcoded(*kind), 16000)
    assert samples.dtype == np.float32
    assert samples.size / 16000 == pytest.approx(seconds, abs=0.1)
    gain = 0.5**0.5 if "stereo" in kind else 1  # FFmpeg spreads one channel's power over two
    assert samples.std() == pytest.approx(gain * loudness, rel=0.15)


def test_audio_past_the_limit_is_refused():
    file = io.BytesIO()
    with wave.open(file, "wb") as slow:
        slow.setparams((1, 2, 1, 0, "NONE", ""))  # one sample to a second
        slow.writeframes(bytes(2 * 4000))
    with pytest.raises(ValueError, match="longer than the limit of 3600 s"):
        media.audio(file.getvalue(), 16000)


def test_clips_share_a_batch_and_get_their_own_transcripts(whisper):
    samples = media.audio(SPEECH, 16000)
    requests = [
        request(args=[base64.encodebytes(SPEECH)]),
        request(args=[b"RIFF"]),
        request(args=(samples[:17000, None], "np")),
        request(args=as_json({"raw": media.audio(SPEECH, 8000).tolist(), "sampling_rate": 8000})),
    ]
    whole, broken, part, resampled = whisper.execute(*requests)
    assert "cannot be decoded as audio" in broken.message()
    assert "wonderful" in whole[0]["text"]
    assert "wonderful" in resampled[0]["text"]
    assert "wonderful" not in part[0]["text"]
    assert [part] == whisper.execute(requests[2])


def test_audio_longer_than_whispers_window_is_all_transcribed(whisper):
    speech = media.audio(SPEECH, 16000)
    samples = np.concatenate([np.zeros(16000 * 31, np.float32), speech])
    ((result,),) = whisper.execute(request(args=samples, num_beams=["1"]))
    assert "wonderful" in result["text"]


@pytest.mark.parametrize(
    ("parameters", "why"),
    [
        ({}, "holds no config.json"),
        ({"task": "ner"}, "holds no config.json; put the saved model there, or set"),
        (
            {"task": "ner", "model_settings": '{"parameters": {"uri": "gpt2"}}'},
            "gpt2: no such folder",
        ),
        ({"task": "ner", "pretrained_model": "./gone"}, "gone: no such folder"),
        (
            {"task": "ner", "pretrained_model": "org/name", "model_kwargs": "[]"},
            "'model_kwargs' is '[]'; it must be a JSON object",
        ),
    ],
)
def test_bad_settings_are_refused(folder, parameters, why):
    with pytest.raises(LoadError) as refused:
        settings_of(folder, **parameters)
    assert why in str(refused.value)
