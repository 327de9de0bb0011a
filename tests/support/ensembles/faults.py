"""Faults in the scripts of the correct ensembles. Each is one small edit to one script."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ScriptFault:
    """An edit to one step's script, and the words that its diagnosis must hold."""

    step: str
    old: str
    new: str
    words: str = ""

    @property
    def ensemble(self):
        return self.step.partition("_")[0]

    def planted(self, member, suffix=""):
        """Return the ensemble with this fault.

        The step and the ensembles around it get the suffix, so that they can share a repository,
        and the other steps, with the correct one.
        """
        if member.name == self.step:
            return replace(member, name=member.name + suffix, edits=((self.old, self.new),))
        steps = tuple(self.planted(step, suffix) for step in member.steps)
        if steps == member.steps:
            return member
        return replace(member, name=member.name + suffix, steps=steps)


_TEXTS = "texts = texts_in(first)"
_LIMIT = 'self.settings["max_length"]'
_WEIGHTS = "weights = mask[..., None].astype(np.float32)"
_LABELS = 'np.array(self.settings["labels"])'
_RGB = 'picture = picture.convert("RGB")'


def _each_text(step, expression, words):
    return ScriptFault(step, _TEXTS, f"texts = [{expression} for text in texts_in(first)]", words)


def cuts_at(step, length, words):
    return ScriptFault(step, _LIMIT, str(length), words)


SCRIPT_FAULTS = {
    "cuts_at_96": cuts_at("reviews_tokenise", 96, "cuts at 96 tokens, and the model takes 128"),
    "never_cuts": cuts_at("reviews_tokenise", 10**6, "does not cut at 128 tokens"),
    "no_special_tokens": ScriptFault(
        "reviews_tokenise", "(texts)", "(texts, add_special_tokens=False)", "no [CLS]"
    ),
    "lower_cases": _each_text("reviews_tokenise", "text.lower()", "lower-cases"),
    "reads_one_line": _each_text("reviews_tokenise", r'text.split("\n")[0]', "first line"),
    "refuses_empty_text": _each_text("reviews_tokenise", "text[0] + text[1:]", "IndexError"),
    "mask_of_ones": ScriptFault(
        "reviews_tokenise", "row.attention_mask", "[1] * len(row)", "mask that covers the padding"
    ),
    "rows_sorted_by_length": ScriptFault(
        "reviews_tokenise", "(texts)", "(sorted(texts, key=len))", "rows"
    ),
    "labels_sorted": ScriptFault(
        "reviews_pick", _LABELS, f"np.sort({_LABELS})", "labels are in another order"
    ),
    "softmax_twice": ScriptFault(
        "reviews_pick", "softmax(raw)", "softmax(softmax(raw))", "softmax is applied twice"
    ),
    "nested_cuts_the_start": ScriptFault(
        "tickets_tokenise", _LIMIT, f'{_LIMIT}, direction="left"', "cuts long text at its start"
    ),
    "nested_drops_non_ascii": _each_text(
        "tickets_tokenise", 'text.encode("ascii", "ignore").decode()', "not ASCII"
    ),
    "nested_picks_the_worst": ScriptFault("tickets_pick", "argsort(-shares", "argsort(shares"),
    "pair_swapped": ScriptFault(
        "claims_tokenise", "texts, texts_in(second)", "texts_in(second), texts", "swaps the two"
    ),
    "token_types_dropped": ScriptFault(
        "claims_tokenise", "row.type_ids", "[0] * len(row)", "token types that are all 0"
    ),
    "pads_on_the_left": ScriptFault(
        "claims_tokenise", "enable_padding()", 'enable_padding(direction="left")', "on the left"
    ),
    "softmax_over_the_batch": ScriptFault("claims_pick", "softmax(raw)", "softmax(raw.T).T"),
    "strips_accents": ScriptFault(
        "mentions_tokenise",
        "self.tokenizer.enable_padding()",
        "self.tokenizer.enable_padding(); self.tokenizer.normalizer.strip_accents = True",
        "strips accents",
    ),
    "entity_ends_one_short": ScriptFault(
        "mentions_group", '"end": span["end"]', '"end": span["end"] - 1', "whose end should be"
    ),
    "entity_offsets_in_bytes": ScriptFault(
        "mentions_group",
        '"start": span["start"]',
        '"start": len(text[: span["start"]].encode())',
        "whose start should be",
    ),
    "neighbouring_entities_joined": ScriptFault("mentions_group", 'tag.startswith("B-") or ', ""),
    "mean_includes_padding": ScriptFault(
        "search_pool",
        _WEIGHTS,
        "weights = np.ones_like(states[..., :1])",
        "the mean includes padding",
    ),
    "not_normalised": ScriptFault(
        "search_pool", " / np.linalg.norm(pooled, axis=1, keepdims=True)", "", "normalisation"
    ),
    "first_token_for_the_mean": ScriptFault(
        "search_pool",
        "(states * weights).sum(axis=1) / weights.sum(axis=1)",
        "states[:, 0]",
        "takes the first token",
    ),
    "str_of_bytes": _each_text("search_tokenise", "str(text.encode())", "str() of the bytes"),
    "only_the_first_window": ScriptFault("helpdesk_split", ", *piece.overflowing]", "]"),
    "passage_without_its_type": ScriptFault(
        "helpdesk_split", "len(head) : size] = 1", "len(head) : size] = 0", "token types"
    ),
    "answer_ends_one_short": ScriptFault("helpdesk_pick", "last, 1]]", "last, 1] - 1]"),
    "start_and_end_swapped": ScriptFault(
        "helpdesk_pick", "starts[:, :, None] + ends[:, None]", "ends[:, :, None] + starts[:, None]"
    ),
    "bgr": ScriptFault(
        "photos_decode", "(pixels / 255", "(pixels[..., ::-1] / 255", "channels are BGR"
    ),
    "no_exif_rotation": ScriptFault("photos_decode", "ImageOps.exif_transpose", "", "EXIF"),
    "only_takes_rgb": ScriptFault(
        "photos_decode", _RGB, "pass", "of the kind 'alpha', 'cmyk', 'grey' or 'palette'"
    ),
    "cmyk_read_as_rgba": ScriptFault(
        "photos_decode",
        _RGB,
        'picture = Image.merge("RGB", picture.split()[:3]) if len(picture.getbands()) == 4 '
        'else picture.convert("RGB")',
    ),
    "squeezes_and_does_not_crop": ScriptFault(
        "photos_decode",
        "(int(RESIZED * side / min(picture.size)) for side in picture.size)",
        "CROPPED, CROPPED",
        "squeezes the whole picture",
    ),
    "bilinear_for_bicubic": ScriptFault("photos_decode", "BICUBIC", "BILINEAR", "resamples"),
    "top_classes_unsorted": ScriptFault(
        "photos_pick",
        'np.argsort(-shares, axis=1)[:, : self.settings["top"]]',
        'np.sort(np.argsort(-shares, axis=1)[:, : self.settings["top"]])',
    ),
    "divides_by_128": ScriptFault("camera_scale", "127.5", "128", "divides by 128, not 127.5"),
    "reshapes_for_transpose": ScriptFault(
        "camera_scale", "transpose(0, 3, 1, 2)", "reshape(-1, 3, 32, 32)", "does not transpose"
    ),
}
