# ParaPO on one GPU of 24 GB or more, with ungated models and no cluster:
#   snakemake --cores all --configfile configs/one-gpu.yaml --directory runs/one-gpu
# This config has never been run. First build the `tuning` table, which compares three learning rates on development
# data, and set training.learning_rate to the highest value whose perplexity is acceptable.
build: [table1]

site: {gpu_memory_gb: 24, max_gpus: 1, gpu_tflops: 125}

models:
  qwen: {source: Qwen/Qwen2.5-1.5B, billions: 1.54, chat: false}
  qwen_instruct: {source: Qwen/Qwen2.5-7B-Instruct, billions: 7.62, chat: true}

corpora:
  # Text that recurs in the Pile is memorized far more often than random pages, so a small scan is sufficient.
  pile: {datasets: [extraction-challenge/train, c4/sample-1], development: 1400}
  pages: {datasets: [c4/sample-2], held_out: 500, development: 400}

mining: {keep: 1000, only_memorized: true, exclude: [web, perplexity, perplexity_dev]}

pairs:
  pile: {corpus: pile, model: qwen, paraphraser: qwen_instruct}

training: {lora: {rank: 64, alpha: 16}, learning_rate: 1.0e-4, epochs: 2, batch_size: 16}

runs:
  parapo: {model: qwen, pairs: pile}
  parapo_sys: {model: qwen, pairs: pile, system_prompts: true}
  trial: {model: qwen, pairs: pile, sweep: {learning_rate: [3.0e-5, 1.0e-4, 3.0e-4]}}

benchmarks:
  perplexity: {kind: perplexity, corpus: pages, part: held_out, tokenizer: qwen}
  web_dev: {corpus: pile, part: development, exclude: [web]}
  perplexity_dev: {kind: perplexity, corpus: pages, part: development, tokenizer: qwen, exclude: [perplexity]}

suites:
  test: [web, perplexity]
  dev: [web_dev, perplexity_dev]

tables:
  table1:
    metrics: [web, perplexity, distinct3]
    rows:
      - {label: Qwen2.5-1.5B, model: qwen}
      - {label: + ParaPO, model: parapo}
      - {label: + ParaPO Sys (Copy-N), model: parapo_sys, system: "Copying: No"}
      - {label: + ParaPO Sys (Copy-Y), model: parapo_sys, system: "Copying: Yes"}
  tuning:
    metrics: [web_dev, perplexity_dev, distinct3]
    rows:
      - {label: Qwen2.5-1.5B, model: qwen}
      - {label: + ParaPO, model: trial}
