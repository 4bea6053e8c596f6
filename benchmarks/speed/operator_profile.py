"""Break a stage's time down by kind of operator."""

import re
from collections import Counter

import torch
from torch.profiler import ProfilerActivity

# These match operator names on a CPU, and kernel names on a GPU. The first match wins.
_CATEGORY_PATTERNS = {
    "attention": "attention|bmm|embedding_bag|flash|fmha|sdpa",
    "matrix products": r"linear|mm_?$|matmul|gemm|nvjet|cublas",
    "optimizer": "adam|foreach|multi_tensor|vector_norm",
    "transfers": "memcpy [hd]to[hd](?<!dtod)",
    "other operators": "",
}


def profile_by_category(run_stage):
    """Profile `run_stage`, which returns its seconds, and return each category's percentage of them as text.

    "outside torch" is mostly loading, saving and tokenizing.
    """
    has_gpu = torch.cuda.is_available()
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA if has_gpu else ProfilerActivity.CPU]) as profile:
        total_seconds = run_stage()
    # The profiler's built-in summary takes minutes on an audit.
    events = profile.profiler.kineto_results.events()
    if has_gpu:
        events = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
    else:
        events = [event for event in events if event.name().startswith(("aten::", "mkldnn::"))]
    seconds_by_name = Counter()
    covered_until = 0
    for start, negated_end, name in sorted((event.start_ns(), -event.end_ns(), event.name()) for event in events):
        # A nested operator's time counts towards its caller.
        if (end := -negated_end) > covered_until:
            seconds_by_name[name] += (end - max(start, covered_until)) / 1e9
            covered_until = end
    seconds_by_category = Counter({"outside torch": total_seconds - seconds_by_name.total()})
    for name, seconds in seconds_by_name.items():
        category = next(key for key, pattern in _CATEGORY_PATTERNS.items() if re.search(pattern, name.lower()))
        seconds_by_category[category] += seconds
    parts = [f"{category} {seconds / total_seconds:.0%}" for category, seconds in seconds_by_category.most_common()]
    return f"{', '.join(parts)} of {total_seconds:.1f} s"
