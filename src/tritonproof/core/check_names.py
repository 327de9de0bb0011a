"""The name of every check of our own. Their docstrings go into the manual."""

from enum import StrEnum

# The entry point group under which other packages register checks.
CHECKS_GROUP = "tritonproof.checks"


class CheckName(StrEnum):
    """The checks that a validation can report. pytest's items come in this order."""

    INTEGRITY = "integrity"
    """Holds the files to the hashes in the manifest."""
    LOAD = "load"
    """Loads the model. With `--url` and `--repository`, the current version must be the one that
    answers."""
    SIGNATURE = "signature"
    """Checks names and ranks, and that no input's type can wrap."""
    REFERENCE = "reference"
    """Runs the reference twice, since it can be the wrong side."""
    LENGTHS = "lengths"
    """Sends lengths from 1 to the longest: around each power of two, across each threshold that the
    config names, such as a sliding window, and a few at random. Sounds go past 30 and 60
    seconds."""
    PADDING = "padding"
    """Sends right and left padding, and holes in the mask that hide real ids, in rows of up to
    1,024 tokens. Prompts are left-padded in one batch."""
    LOOK_ALIKES = "look-alikes"
    """Sends requests that differ only in one token, the order, the types or the mask."""
    BATCH_SIZES = "batch-sizes"
    """Sends 1 to `max_batch_size` rows, or a ladder of sizes for a large limit. It ends with the
    largest request: a batch of full rows, of up to 16,384 tokens. A large model gets fewer rows
    there, so that a CPU answers in time."""
    NEIGHBOURS = "neighbours"
    """Sends the same rows together, alone and reordered."""
    REPEATS = "repeats"
    """Sends requests again, as A A B B A A."""
    BATCH_ORDER = "batch-order"
    """Sends large and small batches in turn, and then a long, a short and a long one. It runs
    first, before the model has met every size."""
    CONCURRENCY = "concurrency"
    """Sends bursts of distinct requests. Triton's statistics confirm that some were merged, or the
    report says that none were."""
    PROTOCOLS = "protocols"
    """For a model with no reference, on a server that tritonproof started: HTTP and gRPC must give
    the same."""
    OPTIONS = "options"
    """Sends each optional input, and each set of recorded parameters, that a black box takes:
    alone, left out, and unlike in requests that may be merged."""
    VOCABULARY = "vocabulary"
    """Sends every token id that no other probe used. A vocabulary of more than 65,536 ids is
    sampled, with both of its ends, and so is one that the audit has vouched for. A model that takes
    text gets the words that make those ids."""
    PREPROCESSING = "preprocessing"
    """Sends the kinds of text, pictures and sound that scripts get wrong."""
    UNFINISHED = "unfinished"
    """Starts a sequence on the id of one that never ended."""
    STATES = "states"
    """On the embedded server, fails a config whose states a native backend would cross."""
    BOUNDARIES = "boundaries"
    """Where a black box turns floats into a label, bisects between rows whose labels differ."""
    VALUES = "values"
    """Takes the place of `vocabulary` for pictures, sound and modules. It sends the whole range of
    each input, and its extremes."""
    CONSTANTS = "constants"
    """Tries the numbers and strings that the deployment and the reference hold."""
    ABSENCES = "absences"
    """Sends missing cells, unseen categories, and inputs with nothing to find in them."""
    VARIATIONS = "variations"
    """Sends your own examples cropped, resized, lengthened, and pasted into one another."""
    TABLES = "tables"
    """Sends every id that a plain module looks up."""
    EXTREMES = "extremes"
    """Sends rows that were steered to the largest and smallest activations of each layer, where a
    clip or an overflow shows. A large model gets a sample of its layers."""
    WEIGHTS = "weights"
    """Audits the file's weights, and aims probes at any that differ from the reference's."""
    DEQUANTISED = "dequantised"
    """Runs an int8 file with its rounding undone."""
    ARTIFACT = "artifact"
    """Appears only as a failure, where a quantised file gives nothing usable in process."""
    STAGES = "stages"
    """Compares each boundary of a pipeline."""
    LABELS = "labels"
    """Holds the names that Triton gives for a classifier's classes to the model's `id2label`. A
    missing name, or another class's, fails. Against another server, the two label files must
    agree."""
    PROMPT_IDS = "prompt-ids"
    """The server's token ids for a prompt must equal the reference's. If they differ, nothing else
    is compared."""
    PREFILL = "prefill"
    """The best logprobs must match by token id, at each position of the prompt."""
    DECODE = "decode"
    """They must match at each step too."""
    TEXT = "text"
    """Each token must be the reference's choice under the config, or within a near-tie of it. The
    text must be what the tokens spell."""
    LONG_DECODE = "long-decode"
    """270 cached steps must match. An engine that takes no forced tokens is asked for 96."""
    SAMPLING = "sampling"
    """Samples must vary with the seed, and stay inside top-k and top-p."""
    THRESHOLDS = "thresholds"
    """A generating model must be right on both sides of each length that its config names."""
    PREFIXES = "prefixes"
    """Sends prompts that share their first tokens, or all but their first, and sends them again."""
    END_TOKENS = "end-tokens"
    """It must stop on each end token of the generation config. The reference searches for a prompt
    that ends there, and a pass names any token for which it found none."""
    STOPS = "stops"
    """The token limit, a stop string and streaming must give the right text, with no character
    broken."""
    CHAT = "chat"
    """The server's prompt must be that of `apply_chat_template`: by its ids if the engine gives
    them, and else by their count and the logprobs. The probes have a system message or none,
    several turns, and other scripts."""
    TOOLS = "tools"
    """Tools and their results must reach the prompt as the template says. A required call of a
    `strict` function must fit its schema. A call that the model writes just as its template does
    must not come back as text."""
    RESPONSE_FORMAT = "response-format"
    """The answer must fit its JSON schema."""
    STREAMS = "streams"
    """A streamed chat must equal the whole one in its text, reasoning, tool calls, finish reason
    and usage."""
    DIVERGENCE = "divergence"
    """Below fp32, a generating model's mean KL divergence must be what the precision explains."""
    BAD_REQUEST = "bad-request"
    """An over-long prompt must fail without harming the good ones around it. It is sent only to our
    own export, on a server that tritonproof started."""
    ROUGE = "rouge"
    """The mean ROUGE-L against the reference's text must reach the option `min_rouge_l`."""
    PASS_AT_K = "pass@k"
    """Runs both sides' samples of code, and judges pass@1 as quality."""
    DATA = "data"
    """Sends the examples in batches of like length, synchronously and asynchronously in turn."""
    VALIDATION_DATA = "validation-data"
    """Holds the deployment to the outputs that were recorded with the requests."""
    QUALITY = "quality"
    """Where answers may rightly differ, the task's metric must keep the margin of the
    reference's."""
    EXPLORE = "explore"
    """Sends variations of the probes that made a script run new lines."""
    RANGE = "range"
    """For fp16, runs the reference with every value rounded, as a GPU does. Where that overflows,
    it looks whether the file's own values do, since a CPU can hide that. It names the layers that
    need fp32."""
    DECLARATIONS = "declarations"
    """Holds each response to the shapes and types in the config. The values are compared in any
    case."""
    COVERAGE = "coverage"
    """Makes the run inconclusive if anything was neither compared nor ignored."""
    SPEED = "speed"
    """With `--compare-speed`, measures both sides. It never changes the verdict."""
    TEACHER = "teacher"
    """Holds the served model's quality to that of another model."""
    GOLDEN = "golden"
    """Holds the model to a file of recorded outputs, or records that file."""
