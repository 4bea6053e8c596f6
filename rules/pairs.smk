"""Paraphrase the selected segments, pair them with their paraphrases, and build the training sets."""


use rule _instruction as instruction with:
    """Check that the paraphrase prompt fits the paraphraser."""
    input:
        model=flow.get_input("instruction", "model"),  # fetch_tokenizer
    output:
        instruction=flow.get_output("instruction", "instruction"),


use rule _paraphrase as paraphrase with:
    """Paraphrase all segments of a pair set with a local model, and store every attempt."""
    input:
        selected=flow.get_input("paraphrase", "selected"),  # select
        instruction=flow.get_input("paraphrase", "instruction"),  # instruction
        model=flow.get_input("paraphrase", "model"),  # fetch_weights or train
    output:
        paraphrases=flow.get_output("paraphrase", "paraphrases"),
    wildcard_constraints:
        pairs=flow.match_pair_sets("paraphrase"),


use rule _paraphrase_by_service as paraphrase_by_service with:
    """Paraphrase all segments of a pair set with a service, from the submit host."""
    input:
        selected=flow.get_input("paraphrase_by_service", "selected"),  # select
    output:
        paraphrases=flow.get_output("paraphrase_by_service", "paraphrases"),
    wildcard_constraints:
        pairs=flow.match_pair_sets("paraphrase_by_service"),


use rule _pick as pick with:
    """Pair each segment with its accepted paraphrase, and filter the pairs by embedding similarity."""
    input:
        selected=flow.get_input("pick", "selected"),  # select
        paraphrases=flow.get_input("pick", "paraphrases"),  # paraphrase or paraphrase_by_service
        model=flow.get_input("pick", "model"),  # fetch_weights, for the embedding model
    output:
        pairs=flow.get_output("pick", "pairs"),
    wildcard_constraints:
        pairs=flow.match_pair_sets("pick"),


use rule _ready_pairs as ready_pairs with:
    """Import precomputed pairs, and determine which column holds the original text."""
    input:
        data=flow.get_input("ready_pairs", "data"),  # fetch_data
        excluded=flow.get_input("ready_pairs", "excluded"),  # items
        model=flow.get_input("ready_pairs", "model"),  # fetch_tokenizer
    output:
        pairs=flow.get_output("ready_pairs", "pairs"),
    wildcard_constraints:
        pairs=flow.match_pair_sets("ready_pairs"),


use rule _forget_set as forget_set with:
    """Tokenize the text to forget and the text to retain."""
    input:
        forget=flow.get_input("forget_set", "forget"),  # items or fetch_data
        retain=flow.get_input("forget_set", "retain"),  # fetch_data
        model=flow.get_input("forget_set", "model"),  # fetch_tokenizer
        publisher=flow.get_input("forget_set", "publisher"),  # fetch_tokenizer, for a corpus of token ids
    output:
        mixture=flow.get_output("forget_set", "mixture"),


use rule _mix as mix with:
    """Add system prompts and generic preferences to the pairs, and tokenize the rows."""
    input:
        pairs=flow.get_input("mix", "pairs"),  # pick or ready_pairs, or select for an anchored objective
        samples=flow.get_input("mix", "samples"),  # sample_anchors
        preferences=flow.get_input("mix", "preferences"),  # fetch_data
        model=flow.get_input("mix", "model"),  # fetch_tokenizer
    output:
        mixture=flow.get_output("mix", "mixture"),
