"""Build disjoint fine-tuning sets for CP-Fuse, and check and trace the fusion of two models."""


use rule _split_data as split_data with:
    """Divide a dataset into parts that have no work in common."""
    input:
        data=flow.get_input("split_data", "data"),  # fetch_data
        segments=flow.get_input("split_data", "segments"),  # segment or segment_built_in
        model=flow.get_input("split_data", "model"),  # fetch_tokenizer
    output:
        parts=directory(flow.get_output("split_data", "parts")),


use rule _fine_tuning_set as fine_tuning_set with:
    """Tokenize one part of a split, and mark the tokens that the Goldfish loss excludes."""
    input:
        split=flow.get_input("fine_tuning_set", "split"),  # split_data
        model=flow.get_input("fine_tuning_set", "model"),  # fetch_tokenizer
    output:
        mixture=flow.get_output("fine_tuning_set", "mixture"),


use rule _check_pair as check_pair with:
    """Check that two models have the same vocabulary."""
    input:
        model=flow.get_input("check_pair", "model"),  # fetch_tokenizer
        other=flow.get_input("check_pair", "other"),  # fetch_tokenizer
    output:
        result=flow.get_output("check_pair", "result"),


use rule _trace_fusion as trace_fusion with:
    """Record both models' log-probabilities along one fused output."""
    input:
        prompts=flow.get_input("trace_fusion", "prompts"),  # prompts
        model=flow.get_input("trace_fusion", "model"),  # fetch_weights or train
        other=flow.get_input("trace_fusion", "other"),  # fetch_weights or train, for a defence
        checks=flow.get_input("trace_fusion", "checks"),  # check_pair
        protected=flow.get_input("trace_fusion", "protected"),  # split_data or fetch_data, for MemFree
        publisher=flow.get_input("trace_fusion", "publisher"),  # fetch_tokenizer, for a corpus of token ids
    output:
        trace=flow.get_output("trace_fusion", "trace"),
