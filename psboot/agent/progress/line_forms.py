"""The forms in which trainers print their progress, and the reading of one line."""

import enum
import functools
import math
import re
from collections.abc import Mapping

from msgspec import Struct


class Look(enum.Enum):
    """How a line shows its counter."""

    BAR = enum.auto()
    WORDS = enum.auto()


class Form(Struct, frozen=True):
    """One kind of line. Its groups are `step`, and may be `total`, `epoch` and `label`."""

    pattern: str
    look: Look
    # The counter begins again at each epoch.
    is_per_epoch: bool = False
    # The counter never does, although the line may name an epoch.
    is_global: bool = False


_COUNT = r"\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,15}"
_COUNTER = rf"""['"]?\s*[:=#]?\s*[\[(]?\s*(?P<step>{_COUNT})(?![\w]|\.\d|-\d)"""
_OF = rf"(?:\s*(?:/|of)\s*(?P<total>{_COUNT}))?"
_STEP_WORD = (
    r"(?<![a-z_/-])(?:(?:train|trainer|training)[_/])?(?P<label>steps?|iter|iteration|update)"
)
# The first form that matches counts.
FORMS = (
    # tqdm, and so Lightning and Hugging Face's Trainer. A download's bar has another unit.
    Form(
        r"^(?P<label>[^|]*?)(?:\d{1,3}%)?\|[^|]*\| *(?P<step>\d{1,15})/(?:(?P<total>\d{1,15})|\?)"
        r" \[[^,\]]*, *[\d.?]+ ?(?P<unit>[^,\]]*)(?=[,\]])(?=.*\])",
        Look.BAR,
    ),
    Form(
        r"^(?P<label>.*?)(?<!\d)(?P<step>\d{1,15})[a-z]+"
        r" \[[\d:]+, *[\d.?]+ ?(?P<unit>[^,\]]*)(?=[,\]])(?=.*\])",
        Look.BAR,
    ),
    # A bar with rounded counts, as in 1.2M/3.4G, gives no step.
    Form(r"(?P<step>\d{1,3})%\|[^|]*\| *[\d.]+(?P<unit>[kMGT.])", Look.BAR),
    # Keras, with its bar or with a line for each epoch.
    Form(
        r"^ *(?P<step>\d{1,15})/(?:(?P<total>\d{1,15})|Unknown) (?P<keras>.*?(?:s/step|ETA: \S+))",
        Look.BAR,
        is_per_epoch=True,
    ),
    # timm, and PyTorch's own examples.
    Form(
        r"(?P<label>\bTrain|\bEpoch|\bTest):? \[?(?P<epoch>\d{1,9})?\]? ?"
        r"\[ *(?P<step>\d{1,15})/ *(?P<total>\d{1,15})(?=\]| \( *\d+%\)\]  )",
        Look.WORDS,
        is_per_epoch=True,
    ),
    # NeMo, which gives its total beside another counter.
    Form(
        r"iteration \d+/(?P<total>\d{1,15}) .*global_step: (?P<step>\d{1,15})",
        Look.WORDS,
        is_global=True,
    ),
    Form(rf"(?<![a-z_])global[_ ]step{_COUNTER}{_OF}", Look.WORDS, is_global=True),
    # Megatron, torchtitan, DeepSpeed, TensorFlow's logging hook, nanoGPT, JSON and plain loops.
    Form(rf"{_STEP_WORD}{_COUNTER}{_OF}", Look.WORDS),
    Form(rf"(?<![a-z_-])(?P<label>batch){_COUNTER}{_OF}", Look.WORDS, is_per_epoch=True),
)

NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
_NAME = r"(?<![\w/.@-])(?P<name>[a-z][\w/.@-]{0,40}(?: [a-z][\w-]{0,20}){0,3}?)"
_PAIR = (
    rf"""{_NAME}['"]?(?: *[:=] *| +)(?:['"]|tensor\(|np\.\w+\()?"""
    rf"(?P<value>{NUMBER})(?![\w:/-]|\.\d|,\d{{3}}| iterations)"
)
_EPOCH = rf"""(?<![a-z_])epoch['"]?\s*[:=#]?\s*\[?\s*(\d{{1,9}})(?!\d|\.\d)\]?{_OF}"""
_LOSS = (
    r"(?:(?:reduced|avg|mean|total|train|training|tr|lm|batch|running)[_/ ])*loss(?:_step|/train)?"
)
_NO_TRAINING = r"(?<![a-z])(val|valid|validat[a-z]+|eval(?:uat[a-z]+)?|test|testing|predict[a-z]*|sanity)(?![a-z])"
_OTHER_LOSS = rf"{_NO_TRAINING}|\b(best|min|lowest|final|aux|z|kl|reg|packet) "
_NO_METRIC = (
    r"(?:.*[ _/])?(?:steps?|iter|iteration|update|batch|of|rank|v_num|time|timestamp|info|pid)"
)
_MAX_METRICS = 24


class Line(Struct, frozen=True):
    """What one line says. `source` is the same for the lines of one counter."""

    metrics: dict[str, float]
    look: Look | None = None
    source: str = ""
    step: int | None = None
    total: int = 0
    epoch: int | None = None
    epochs: int = 0
    # The number of the first epoch, if the form tells.
    first_epoch: int | None = None
    is_per_epoch: bool = False
    # The line counts something else, such as a download or a validation.
    is_other_work: bool = False
    # The bar's label says that it is the training.
    is_labelled: bool = False


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE | re.ASCII)


def read_line(text: str) -> Line | None:
    """Return what a line without colour says about progress, if it says anything."""
    if not _compiled(r"step|iter|update|batch|epoch|loss|\d\]|s[,\]]|s/\w|ETA").search(text):
        return None
    # Some patterns would take cubic time on a long run of spaces.
    text = re.sub(r"\s{3,}", "  ", text)
    epoch = _compiled(_EPOCH).search(text)
    for form in FORMS:
        if match := _compiled(form.pattern).search(text):
            return _counted_line(form, match, epoch)
    metrics = _metrics(text)
    is_other_work = _names_other_work(text.lower().partition("loss")[0])
    if epoch:
        epochs = _whole(epoch["total"])
        return Line(metrics, epoch=int(epoch[1]), epochs=epochs, is_other_work=is_other_work)
    return Line(metrics, is_other_work=is_other_work) if metrics else None


def _counted_line(form: Form, match: re.Match[str], epoch: re.Match[str] | None) -> Line | None:
    groups, text = match.groupdict(), match.string
    label = re.sub(r"[\d.]+", "", groups.get("label") or "").strip(" :").lower()
    before, after = text[: match.start("step")], text[match.end() :]
    is_bar = form.look is Look.BAR
    metrics = _metrics(
        f"{groups.get('label') or '' if is_bar else text[: match.start()]} | {after}"
    )
    is_other_work = _names_other_work(before)
    is_labelled = is_bar and bool(re.search(r"train|epoch|step|iter", label))
    if is_bar:
        counts_steps = re.fullmatch(
            r"(s/)?(it\w*|steps?|batch\w*|updates?)?(/s)?", groups.get("unit") or ""
        )
        is_other_work |= not counts_steps
        is_other_work |= (
            "loss" not in metrics and bool(groups.get("keras") or label) and not is_labelled
        )
    elif "loss" not in metrics and _is_prose(text[: match.start()], after, metrics):
        return None
    else:
        is_other_work |= "loss" not in metrics and any(
            _compiled(_NO_TRAINING).match(name) for name in metrics
        )
        label += f" {_word_before(text[: match.start()])} {'loss' in metrics}"
    number = groups.get("epoch") or (not form.is_global and epoch and epoch[1])
    counts_from_zero = "v_num" in after or (label.startswith("train ") and not is_bar)
    return Line(
        metrics,
        form.look,
        "keras" if groups.get("keras") else f"{FORMS.index(form)} {label} {groups.get('total')}",
        _whole(groups["step"]),
        _whole(groups.get("total")),
        int(number) if number else None,
        _whole(epoch and epoch["total"]),
        0 if counts_from_zero else None,
        form.is_per_epoch or (is_bar and bool(epoch)),
        is_other_work,
        is_labelled,
    )


def _names_other_work(text: str) -> bool:
    """Tell whether a text names a validation or the like, other than in a metric such as `val_loss`."""
    return bool(_compiled(rf"{_NO_TRAINING}(?![_/ ](loss|acc))").search(text))


def _is_prose(before: str, after: str, metrics: Mapping[str, float]) -> bool:
    """Tell `saved at step 20` and `Step 1/3: unpacking` from a line of progress."""
    is_mention = not re.fullmatch(r"|train\w*|info|done|finished|completed", _word_before(before))
    return bool(is_mention or (not metrics and re.search(r"[a-z]{3}(?<!done)\b", after.lower())))


def _word_before(text: str) -> str:
    word = text.lower().rpartition(" ")[0].rpartition(" ")[2] if text.endswith(" ") else ""
    return word if word.isalpha() else ""


def _whole(text: str | None) -> int:
    return int(text.replace(",", "")) if text else 0


def _metrics(text: str) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for match in _compiled(_PAIR).finditer(text):
        name, value = match["name"].lower(), float(match["value"])
        is_loss = _compiled(rf"(?:\w+ )*?{_LOSS}").fullmatch(name)
        if is_loss and "loss" not in metrics and not _compiled(_OTHER_LOSS).search(name):
            metrics["loss"] = value
        elif name != "loss" and not _compiled(_NO_METRIC).fullmatch(name):
            metrics.setdefault(name, value)
    # Hugging Face prints a NaN loss as 0, and Megatron leaves it out.
    if metrics.get("loss") == 0 and not math.isfinite(metrics.get("grad_norm", 0)):
        metrics["loss"] = math.nan
    if _compiled(r"number of nan iterations: *[1-9]").search(text):
        metrics.setdefault("loss", math.nan)
    return limited(metrics)


def limited(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the loss and the first other metrics, up to the most that psboot keeps."""
    names = sorted(metrics, key=lambda name: name != "loss")[:_MAX_METRICS]
    return {name: metrics[name] for name in names}
