"""Download or check each model and data source, write a record of its files, and pin revisions in parapo.lock."""


use rule _fetch_tokenizer as fetch_tokenizer with:
    """Fetch a model's config and tokenizer at the revision in the lock file."""
    output:
        record=flow.get_output("fetch_tokenizer", "record"),


use rule _fetch_weights as fetch_weights with:
    """Fetch a model's safetensors weights at its tokenizer's revision."""
    input:
        tokenizer=flow.get_input("fetch_weights", "tokenizer"),  # fetch_tokenizer
    output:
        record=flow.get_output("fetch_weights", "record"),


use rule _fetch_data as fetch_data with:
    """Fetch the files of a corpus, preference dataset, pair set, split or benchmark."""
    output:
        record=flow.get_output("fetch_data", "record"),


use rule _fetch_task as fetch_task with:
    """Fetch the data of an lm-eval task."""
    output:
        record=flow.get_output("fetch_task", "record"),
