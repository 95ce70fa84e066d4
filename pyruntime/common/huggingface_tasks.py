"""The Hugging Face tasks that are served, and the keywords that a request may pass to them.

Both are closed lists, because `transformers` takes text in many places for a path or a URL, and
options such as `custom_generate` for code to fetch and run.
"""

from typing import Literal, NamedTuple

Medium = Literal["text", "audio", "image"]


class Task(NamedTuple):
    medium: Medium  # of its subject, the main input: what it classifies, transcribes or continues
    architectures: tuple[str, ...] = ()  # how the names of its models' classes end
    batches: bool = False  # a list of subjects can give what each would give alone
    takes_pair: bool = False  # a second positional argument is not a second subject
    # The keys of a JSON object that is a subject, and not a text that looks like one.
    object_keys: tuple[set[str], ...] = ()


TASKS = {
    "text-classification": Task(
        "text",
        ("ForSequenceClassification",),
        batches=True,
        object_keys=({"text"}, {"text", "text_pair"}),
    ),
    "token-classification": Task("text", ("ForTokenClassification",), batches=True),
    "fill-mask": Task("text", ("ForMaskedLM",), batches=True),
    "zero-shot-classification": Task("text", batches=True, takes_pair=True),
    "feature-extraction": Task("text"),
    "text-generation": Task(
        "text", ("ForCausalLM", "LMHeadModel"), object_keys=({"role", "content"},)
    ),
    "table-question-answering": Task("text", takes_pair=True),
    "automatic-speech-recognition": Task(
        "audio", ("ForCTC", "WhisperForConditionalGeneration"), batches=True
    ),
    "audio-classification": Task("audio", ("ForAudioClassification",)),
    "zero-shot-audio-classification": Task("audio"),
    "image-classification": Task("image", ("ForImageClassification",), batches=True),
    "image-feature-extraction": Task("image"),
    "image-segmentation": Task("image", ("Segmentation",)),
    "object-detection": Task("image", ("ForObjectDetection",)),
    "depth-estimation": Task("image", ("ForDepthEstimation",)),
    "zero-shot-image-classification": Task("image", takes_pair=True),
    "zero-shot-object-detection": Task("image", takes_pair=True),
    "document-question-answering": Task("image", takes_pair=True),
    # Only transformers 4 has these.
    "question-answering": Task("text", ("ForQuestionAnswering",), takes_pair=True),
    "summarization": Task("text"),
    "translation": Task("text"),
    "text2text-generation": Task("text"),
    "image-to-text": Task("image"),
    "visual-question-answering": Task("image", takes_pair=True),
}
ALIASES = {"sentiment-analysis": "text-classification", "ner": "token-classification"}

# Inputs that stand for the first positional argument. `input-0` is what the server calls a tensor
# that came without a name, and `text_input` is usual at the generate route.
SUBJECTS = frozenset(
    {"inputs", "text_inputs", "sequences", "images", "image", "audios", "text"}
    | {"array_inputs", "input-0", "text_input"}
)

# Keywords whose values are passed as they are decoded.
CONTENTS = frozenset(
    {"candidate_labels", "context", "ignore_labels", "query", "question", "table", "targets"}
    | {"word_boxes", "text_pair"}
)

# Keywords that take one string, whatever it looks like.
PHRASES = frozenset({"hypothesis_template", "prefix", "prompt", "stop_sequence"})

# Keywords that take an object of options.
GROUPS = frozenset({"generate_kwargs", "tokenize_kwargs", "tokenizer_kwargs"})

TOKENIZING = frozenset(
    {"truncation", "padding", "add_special_tokens", "stride", "doc_stride", "max_seq_len"}
    | {"max_question_len", "src_lang", "tgt_lang", "tokenize_kwargs", "tokenizer_kwargs"}
)
SPEECH = frozenset(
    {"chunk_length_s", "stride_length_s", "return_timestamps", "return_language", "language"}
    | {"task"}
)
GENERATING = frozenset(
    {"max_new_tokens", "min_new_tokens", "min_length", "do_sample", "temperature", "top_p"}
    | {"min_p", "typical_p", "num_beams", "early_stopping", "length_penalty"}
    | {"repetition_penalty", "no_repeat_ngram_size", "num_return_sequences", "bad_words_ids"}
    | {"pad_token_id", "eos_token_id", "handle_long_generation", "continue_final_message"}
    | {"return_full_text", "return_text", "prefix", "prompt", "stop_sequence", "generate_kwargs"}
)

# Keywords that take one value.
OPTIONS = frozenset(
    {"top_k", "function_to_apply", "aggregation_strategy", "multi_label", "threshold", "pool"}
    | {"mask_threshold", "overlap_mask_area_threshold", "subtask", "sequential", "max_length"}
    | {"clean_up_tokenization_spaces", "handle_impossible_answer", "max_answer_len"}
    | {"align_to_words"}
    | (TOKENIZING | SPEECH | GENERATING) - PHRASES - GROUPS
)

KEYWORDS = CONTENTS | PHRASES | GROUPS | OPTIONS

# The key of a result's text, for each task that writes one.
WRITTEN_TEXTS = ("generated_text", "summary_text", "translation_text", "text")
