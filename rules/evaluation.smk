"""Score each item of each benchmark. A subject is a model, run or defence with an optional system prompt."""


use rule _items as items with:
    """Read a benchmark's passages or questions, and group overlapping items into clusters."""
    input:
        data=flow.get_input("items", "data"),  # fetch_data
        split=flow.get_input("items", "split"),  # split_data
        segments=flow.get_input("items", "segments"),  # segment, segment_built_in or select
        excluded=flow.get_input("items", "excluded"),  # items
        model=flow.get_input("items", "model"),  # fetch_tokenizer
    output:
        benchmark_items=flow.get_output("items", "benchmark_items"),


use rule _prompts as prompts with:
    """Encode a suite's prompts for one tokenizer and system prompt."""
    input:
        benchmark_items=flow.get_input("prompts", "items"),  # items
        model=flow.get_input("prompts", "model"),  # fetch_tokenizer
    output:
        prompts=flow.get_output("prompts", "prompts"),


use rule _generate as generate with:
    """Generate or score all of one subject's outputs for a suite."""
    input:
        prompts=flow.get_input("generate", "prompts"),  # prompts
        model=flow.get_input("generate", "model"),  # fetch_weights or train
        other=flow.get_input("generate", "other"),  # fetch_weights or train, for a defence
        checks=flow.get_input("generate", "checks"),  # check_pair
        protected=flow.get_input("generate", "protected"),  # split_data or fetch_data, for MemFree
        publisher=flow.get_input("generate", "publisher"),  # fetch_tokenizer, for a corpus of token ids
    output:
        generations=flow.get_output("generate", "generations"),


use rule _score as score with:
    """Score stored outputs."""
    input:
        generations=flow.get_input("score", "generations"),  # generate
        punkt=flow.get_input("score", "punkt"),  # fetch_data, for IFEval's sentence splitter
    output:
        item_scores=flow.get_output("score", "item_scores"),


use rule _run_task as run_task with:
    """Score one subject on each item of an lm-eval task."""
    input:
        task=flow.get_input("run_task", "task"),  # fetch_task
        model=flow.get_input("run_task", "model"),  # fetch_weights or train
        other=flow.get_input("run_task", "other"),  # fetch_weights or train, for a defence
        checks=flow.get_input("run_task", "checks"),  # check_pair
        protected=flow.get_input("run_task", "protected"),  # split_data or fetch_data, for MemFree
        publisher=flow.get_input("run_task", "publisher"),  # fetch_tokenizer, for a corpus of token ids
    output:
        item_scores=flow.get_output("run_task", "item_scores"),
