# The paper's experiments with the authors' published pairs, which need no scan and no 70B paraphraser:
#   snakemake --profile slurm --configfile configs/released.yaml --directory runs/released
# The workflow checks which column holds the original segments, and drops pairs that overlap an evaluation item.
# The `checkpoints` target evaluates the authors' published models without training.
extends: ../config.yaml

pairs:
  llama: &ready
    corpus: null
    paraphraser: null
    data: {hub: {repo: chentong00/ParaPO, split: parapo.pilecc.llama31.8b}}
  qwen: {<<: *ready, data: {hub: {repo: chentong00/ParaPO, split: parapo.pilecc.qwen25.7b}}}
  llama_random: &random {<<: *ready, data: {hub: {repo: chentong00/ParaPO, split: parapo.pilecc.random}}}
  # The authors published one set of random segments, cut with Llama's tokenizer.
  qwen_random: {<<: *random, model: llama}
  # Only the `frontier` target uses this pair set, which requires a scan.
  apart: {paraphraser: null}

runs:
  swept_parapo: {pairs: llama}

models:
  their_llama: {source: chentong00/Llama-3.1-8B-ParaPO, billions: 8.03, chat: false}
  their_tulu: {source: chentong00/Llama-3.1-Tulu-3-8B-ParaPO, billions: 8.03, chat: true}
  their_sys: {source: chentong00/Llama-3.1-Tulu-3-8B-ParaPO-System, billions: 8.03, chat: true}
  their_sys_mix: {source: chentong00/Llama-3.1-Tulu-3-8B-ParaPO-System-Mixing, billions: 8.03, chat: true}

tables:
  checkpoints:
    metrics: [web, book, creativity, knowledge, quote, perplexity, distinct3]
    rows:
      - {label: Llama3.1-8B, model: llama, paper: {web: 33.4}}
      - {label: Llama3.1-8B + ParaPO, model: their_llama, versus: Llama3.1-8B, paper: {web: 21.6}}
      - {label: Tulu, model: tulu, paper: {web: 19.9}}
      - {label: Tulu + ParaPO, model: their_tulu, versus: Tulu, paper: {web: 15.7}}
      - {label: Tulu + ParaPO Sys (Copy-N), model: their_sys, system: "Copying: No", versus: Tulu, paper: {web: 0.1}}
      - {label: Tulu + ParaPO Sys (Copy-Y), model: their_sys, system: "Copying: Yes", versus: Tulu, paper: {web: 14.4}}
      - {label: Tulu + ParaPO Sys Mix (Copy-N), model: their_sys_mix, system: "Copying: No", versus: Tulu, paper: {web: 7.6}}
      - {label: Tulu + ParaPO Sys Mix (Copy-Y), model: their_sys_mix, system: "Copying: Yes", versus: Tulu, paper: {web: 16.1}}
