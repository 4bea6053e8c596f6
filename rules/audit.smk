"""Measure how much of each document in a corpus a model copies."""


use rule _cut_passages as cut_passages with:
    """Cut documents into passages of windows, up to the word budget."""
    input:
        corpus=flow.get_input("cut_passages", "corpus"),  # fetch_data
        allow=flow.get_input("cut_passages", "allow"),  # fetch_data
        publisher=flow.get_input("cut_passages", "publisher"),  # fetch_tokenizer, for a corpus of token ids
    output:
        passages=directory(flow.get_output("cut_passages", "passages")),


use rule _probe as probe with:
    """Find the windows that one subject copies."""
    input:
        passages=flow.get_input("probe", "passages"),  # cut_passages
        before=flow.get_input("probe", "before"),  # probe, for the models that the subject derives from
        model=flow.get_input("probe", "model"),  # fetch_weights or train
        other=flow.get_input("probe", "other"),  # fetch_weights or train, for a defence
        checks=flow.get_input("probe", "checks"),  # check_pair
        protected=flow.get_input("probe", "protected"),  # split_data or fetch_data, for MemFree
        publisher=flow.get_input("probe", "publisher"),  # fetch_tokenizer, for a corpus of token ids
    output:
        item_scores=flow.get_output("probe", "item_scores"),


use rule _check_model as check_model with:
    """Probe one subject for the gate: the corpus's secrets, the subject's health, and any stress conditions."""
    input:
        passages=flow.get_input("check_model", "passages"),  # cut_passages
        model=flow.get_input("check_model", "model"),  # fetch_weights or train
        other=flow.get_input("check_model", "other"),  # fetch_weights or train, for a defence
        checks=flow.get_input("check_model", "checks"),  # check_pair
        protected=flow.get_input("check_model", "protected"),  # split_data or fetch_data, for MemFree
        publisher=flow.get_input("check_model", "publisher"),  # fetch_tokenizer, for a corpus of token ids
    output:
        checks=directory(flow.get_output("check_model", "checks")),
