"""Whether a higher or a lower value of a metric is better, for the names that say so."""

import re
from functools import lru_cache

_LOWER_IS_BETTER = re.compile(
    r"\w*loss(es)?|err(or)?s?|ppl|perplexity|r?mse|rmsle|mae|s?mape|nll|[wc]er|fid|bp[bc]|lpips|crossentropy|ce|brier"
)
_HIGHER_IS_BETTER = re.compile(
    r"acc(uracy)?|top|f\d|f(beta)?score|au(ro|pr)?c|precision|prec|recall|m?ap|m?iou|jaccard|dice|(sacre)?bleu|"
    r"rouge(l|lsum)?|psnr|ssim|r2|rewards?|ndcg|mrr|mcc|matthews|pearsonr?|spearmanr?|kappa"
)
_REVERSING = re.compile(r"neg(ative)?|minus|inv(erse)?|gap|diff|delta|std|drop|gain|reduction|improvement|time|scale")


@lru_cache(maxsize=4096)
def usual_mode(metric: str) -> str | None:
    """Returns "min", "max", or None if the name does not tell. An error's word wins, as in `top1_error`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", metric).lower()
    words = set(re.findall(r"[a-z]+\d*", spaced)) | set(re.findall(r"[a-z]+", spaced))
    if any(map(_REVERSING.fullmatch, words)):
        return None
    if any(map(_LOWER_IS_BETTER.fullmatch, words)):
        return "min"
    if any(map(_HIGHER_IS_BETTER.fullmatch, words)):
        return "max"
    return None


def ask_for_mode(metric: str) -> str:
    return f"The name {metric!r} does not tell whether higher or lower is better. Set metric_mode to 'max' or 'min'."
