# An ordinary LLaMA-Factory config. From this folder: gpucache llamafactory train sft.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: lora
dataset: capitals
dataset_dir: data
template: smollm2
cutoff_len: 256
overwrite_cache: true
val_size: 0.25
output_dir: saves
overwrite_output_dir: true
per_device_train_batch_size: 2
learning_rate: 1.0e-3
num_train_epochs: 1
logging_steps: 1
report_to: none
